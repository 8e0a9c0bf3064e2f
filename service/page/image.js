// One image: its boxes, concepts, caption and neighbours.
import { card, fetchPhoto, get, photoFrame } from "./api.js";
import { el, eventually, link } from "./dom.js";

const BOXES_NAMED = 8;
const percent = share => `${100 * share}%`;

export async function imageView(overview, { id }) {
  return describe(overview, await get("image", { id }), fetchPhoto(id, 1280));
}

export function uploadView(overview, image, file) {
  return describe(overview, image, fetchPhoto(image.id, 1280).catch(() => file));
}

function describe(overview, image, photo) {
  const stage = photoFrame(photo);
  stage.classList.add("stage");
  const boxes = image.regions.map((region, rank) => box(image, region, rank));
  const veil = el("canvas", { className: "veil", hidden: true });
  stage.append(...boxes.toReversed(), veil);
  const caption = image.words ? Promise.resolve(image) : overview.run && get("caption", { id: image.id });
  const detail = el("div", { className: "detail" },
    el("div", {}, stage, caption && eventually(caption.then(({ words }) => captionLine(words, stage, veil)))),
    el("aside", {}, regionList(image, boxes, stage), conceptList(image)));
  detail.style.setProperty("--shape", image.width / image.height);
  return [
    el("h1", {}, image.id),
    detail,
    overview.has_neighbours && [el("h2", {}, "Nearest images"), eventually(neighbours(image.id))],
  ];
}

function box({ width, height, regions }, { box: [left, top, right, bottom], name, score }, rank) {
  const isNamed = name && rank < BOXES_NAMED && score >= regions[0].score / 3;
  const element = el("div", { className: isNamed ? "box named" : "box" }, name && el("span", {}, name));
  Object.assign(element.style, {
    left: percent(left / width),
    top: percent(top / height),
    width: percent((right - left) / width),
    height: percent((bottom - top) / height),
  });
  element.style.setProperty("--colour", colour(rank));
  return element;
}

function colour(rank) {
  return `hsl(${(rank * 137) % 360} 90% 68%)`;
}

function whilePointing(element, begin, end) {
  element.tabIndex = 0;
  element.onpointerenter = element.onfocus = begin;
  element.onpointerleave = element.onblur = end;
  return element;
}

function regionList({ regions, has_weak_attributes }, boxes, stage) {
  const row = ({ name, score }, rank) => {
    const pick = on => () => [stage, boxes[rank]].forEach(each => each.classList.toggle("picked", on));
    const swatch = el("i");
    swatch.style.background = colour(rank);
    const cells = [swatch, el("span", {}, name ?? "unlabelled"), name && el("span", { className: "quiet" }, score.toFixed(2))];
    return whilePointing(el("li", {}, cells), pick(true), pick(false));
  };
  const all = el("input", { type: "checkbox", checked: !regions.some(region => region.name) });
  all.onchange = () => stage.classList.toggle("all", all.checked);
  all.onchange();
  return regions.length > 0 && [
    el("h2", {}, `${regions.length} regions`, el("label", {}, all, " draw all")),
    el("ol", { className: "regions" }, regions.map(row)),
    has_weak_attributes && el("p", { className: "quiet" }, "* learned from captions, not from labelled boxes"),
  ];
}

function conceptList({ concepts }) {
  const chip = ({ word, score }) =>
    link("images", { kind: "concept", q: word }, word, el("span", { className: "quiet" }, ` ${score.toFixed(2)}`));
  return concepts.length > 0 && [el("h2", {}, "Concepts"), el("p", { className: "chips" }, concepts.slice(0, 16).map(chip))];
}

function captionLine(words, stage, veil) {
  const look = attention => () => {
    stage.classList.toggle("picked", Boolean(attention));
    veil.hidden = !attention;
    if (!attention) return;
    Object.assign(veil, { width: attention[0].length, height: attention.length });
    const pixels = new ImageData(veil.width, veil.height);
    attention.flat().forEach((weight, index) => { pixels.data[4 * index + 3] = 225 * (1 - weight / 99); });
    veil.getContext("2d").putImageData(pixels, 0, 0);
  };
  const spans = words.flatMap(({ word, probability, attention }) => [
    whilePointing(el("span", { title: `probability ${probability.toFixed(2)}` }, word), look(attention), look(null)),
    " ",
  ]);
  const hint = words.some(word => word.attention) && el("p", { className: "quiet" }, "Point at a word to see where the model looked.");
  return [el("p", { className: "caption" }, spans), hint];
}

async function neighbours(id) {
  const found = await get("neighbours", { id });
  return el("div", { className: "cards small" }, found.map(other => card(other.id, other.cosine.toFixed(2))));
}
