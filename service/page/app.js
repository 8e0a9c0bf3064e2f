import { Refused, abandonRequests, card, get, hasToken, setToken, upload } from "./api.js";
import { address, count, el, link, problem } from "./dom.js";
import { imageView, uploadView } from "./image.js";

const IMAGES_A_PAGE = 60;
const FAILURES_A_PAGE = 100;
const [header, main] = ["header", "main"].map(tag => document.querySelector(tag));
const views = { images: imagesView, image: imageView, failures: failuresView, recipes: recipesView };
let overview = null;
let visit = 0;

async function imagesView(overview, { kind = "name", q = "", page = 1 }) {
  const { total, ids, damaged } = await get("search", { kind, q, offset: (page - 1) * IMAGES_A_PAGE, limit: IMAGES_A_PAGE });
  const pages = () => pager("images", { kind, q }, Number(page), Math.ceil(total / IMAGES_A_PAGE));
  return [
    el("div", { className: "bar" }, el("h1", {}, `${count(total)} ${total === 1 ? "image" : "images"}`), pages()),
    damaged > 0 && problem({ message: `Left out because their records are damaged: ${damaged}. featshard repair mends them.` }),
    el("div", { className: "cards" }, ids.map(id => card(id))),
    el("div", { className: "bar" }, pages()),
  ];
}

async function failuresView(overview, { page = 1 }) {
  const { total, failures } = await get("failures", { offset: (page - 1) * FAILURES_A_PAGE, limit: FAILURES_A_PAGE });
  const pages = pager("failures", {}, Number(page), Math.ceil(total / FAILURES_A_PAGE));
  return [
    el("div", { className: "bar" }, el("h1", {}, `Failed inputs: ${count(total)}`), pages),
    table(failures.map(({ id, path, reason }) => [id || path, reason])),
  ];
}

async function recipesView() {
  const { groups, other_versions } = await get("overview");
  const settings = (value, prefix = "") =>
    Object.entries(value).flatMap(([key, each]) =>
      each?.constructor === Object ? settings(each, `${prefix}${key}.`) : [[prefix + key, String(each)]]);
  const versions = [...Object.entries(groups), ...other_versions.map(version => ["Not current", version])];
  return versions.flatMap(([title, { version, images, fields, models, recipe }]) => [
    el("h2", {}, `${title}: ${count(images)} images`),
    table(settings({ version, fields, ...models, recipe })),
  ]);
}

function table(rows) {
  return el("table", {}, rows.map(cells => el("tr", {}, cells.map(cell => el("td", {}, cell)))));
}

function pager(view, parameters, page, pages) {
  const step = (to, text) => to >= 1 && to <= pages && link(view, { ...parameters, page: to }, text);
  const number = el("input", { type: "number", min: 1, max: pages, value: page, required: true, ariaLabel: "Page" });
  const jump = submits(() => { location.hash = address(view, { ...parameters, page: number.valueAsNumber }); });
  return pages > 1 && el("form", jump, step(page - 1, "Previous"), number, `of ${count(pages)}`, step(page + 1, "Next"));
}

function submits(action) {
  return { onsubmit: event => { event.preventDefault(); action(); } };
}

function searchForm({ kind, q = "" }) {
  const kinds = el("select", { ariaLabel: "Search by" }, [...Object.keys(overview.words), "name"].map(each => el("option", {}, each)));
  kinds.value = kind ?? kinds.value;
  const words = el("datalist", { id: "words" });
  kinds.onchange = () => words.replaceChildren(...(overview.words[kinds.value] ?? []).map(value => el("option", { value })));
  kinds.onchange();
  const query = el("input", { type: "search", value: q, placeholder: "Search", ariaLabel: "Search" });
  query.setAttribute("list", words.id);
  const search = submits(() => { location.hash = address("images", { kind: kinds.value, q: query.value }); });
  return el("form", search, kinds, query, words, el("button", {}, "Find"));
}

function navigation(parameters) {
  const chooser = el("input", { type: "file", hidden: true, onchange: () => showUpload(chooser.files[0]) });
  return [
    link("images", {}, el("strong", {}, overview.name)),
    searchForm(parameters),
    overview.uploads && el("button", { onclick: () => chooser.click(), title: "Or drop one on the page" }, "Add a photograph"),
    overview.uploads && chooser,
    link("recipes", {}, "Recipes"),
    link("failures", {}, `Failed (${count(overview.failures)})`),
    el("button", { onclick: () => signIn() }, "Sign out"),
  ].filter(Boolean);
}

function signIn(error) {
  setToken(null);
  overview = null;
  const token = el("input", { type: "password", required: true, autocomplete: "off", pattern: "[ -~]+" });
  const form = el("form", submits(() => { setToken(token.value.trim()); route(); }),
    el("h1", {}, "featshard"), el("label", {}, "Token", token), el("button", {}, "Open the store"), error && problem(error));
  form.className = "sign-in";
  header.replaceChildren();
  main.replaceChildren(form);
  token.focus();
}

async function show(view) {
  const current = ++visit;
  abandonRequests();
  main.ariaBusy = "true";
  const children = await view().catch(error => error);
  if (current !== visit) return;
  main.ariaBusy = "false";
  if (children instanceof Refused) return signIn(children);
  main.replaceChildren(...(children instanceof Error ? [problem(children)] : children.flat().filter(Boolean)));
  scrollTo(0, 0);
}

function route() {
  if (!hasToken()) return signIn();
  const [name, query] = location.hash.slice(1).split("?");
  const parameters = Object.fromEntries(new URLSearchParams(query));
  show(async () => {
    overview ??= await get("overview");
    header.replaceChildren(...navigation(parameters));
    return (Object.hasOwn(views, name) ? views[name] : imagesView)(overview, parameters);
  });
}

function showUpload(file) {
  if (!file || !overview) return;
  main.replaceChildren(el("p", { className: "quiet" }, `Extracting ${file.name}…`));
  show(async () => {
    const image = await upload(file);
    history.pushState(null, "", address("image", { id: image.id }));
    return uploadView(overview, image, file);
  });
}

addEventListener("hashchange", route);
addEventListener("dragover", event => event.preventDefault());
addEventListener("drop", event => { event.preventDefault(); showUpload(event.dataTransfer.files[0]); });
route();
