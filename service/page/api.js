// The token lives in this tab and travels only in a header.
import { el, link } from "./dom.js";

const TOKEN = "featshard token";
let leaving = new AbortController();

export class Refused extends Error {}

export function setToken(token) {
  if (token) sessionStorage.setItem(TOKEN, token);
  else sessionStorage.removeItem(TOKEN);
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

export function abandonRequests() {
  leaving.abort();
  leaving = new AbortController();
}

async function request(path, options = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem(TOKEN)}`, Accept: "application/json" };
  const response = await fetch(`v1/${path}`, { headers, signal: leaving.signal, ...options });
  if (response.status === 401) throw new Refused("The service does not accept this token.");
  if (!response.ok) {
    const { detail } = await response.json().catch(() => ({}));
    throw new Error(typeof detail === "string" ? detail : `The service answers ${response.status}.`);
  }
  return response;
}

export async function get(path, parameters = {}) {
  return (await request(`page/${path}?${new URLSearchParams(parameters)}`)).json();
}

export async function upload(file) {
  return (await request("uploads", { method: "POST", body: file })).json();
}

export async function fetchPhoto(id, side) {
  return (await request(`page/photo?${new URLSearchParams({ id, side })}`)).blob();
}

export function photoFrame(blob) {
  const frame = el("div", { className: "frame" });
  const missing = () => frame.prepend(el("span", { className: "missing" }, "no photograph"));
  blob.then(content => {
    const image = el("img", { alt: "", src: URL.createObjectURL(content) });
    image.decode().then(() => frame.prepend(image), missing).finally(() => URL.revokeObjectURL(image.src));
  }, missing);
  return frame;
}

export function card(id, note) {
  const name = el("span", { className: "name" }, id.slice(id.lastIndexOf("/") + 1) || id);
  const anchor = link("image", { id }, photoFrame(fetchPhoto(id, 256)), name, note && el("span", { className: "quiet" }, note));
  return Object.assign(anchor, { className: "card", title: id });
}
