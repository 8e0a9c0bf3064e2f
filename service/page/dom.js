// Strings only ever become text nodes, so file names and captions cannot become markup.
export function el(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter(child => child || child === 0));
  return element;
}

export function link(view, parameters, ...children) {
  return el("a", { href: address(view, parameters) }, ...children);
}

export function address(view, parameters = {}) {
  return `#${view}?${new URLSearchParams(parameters)}`;
}

export const count = number => number.toLocaleString("en");

export function problem(error) {
  return el("p", { className: "problem", role: "alert" }, error.message);
}

// A place that shows its content when it arrives, or why it did not.
export function eventually(content) {
  const place = el("div", {}, el("p", { className: "quiet" }, "Loading…"));
  content.then(
    children => place.replaceChildren(...[children].flat().filter(Boolean)),
    error => place.replaceChildren(problem(error)),
  );
  return place;
}
