"use strict";

const byId = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;
const grouped = (count) => count.toLocaleString("en");
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
const plural = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;

// Text only ever goes in through textContent, so none of a user's can become markup.
function add(parent, tag, attributes = {}, text = "") {
  const drawn = tag === "svg" || parent instanceof SVGElement;
  const node = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

function setText(id, text) {
  const node = byId(id);
  if (node.textContent !== String(text)) node.textContent = text;
  return node;
}

// An address on the server that this page came from, with the page's token.
function served(path, query = {}) {
  const token = new URLSearchParams(location.search).get("token") ?? "";
  return `${path}?${new URLSearchParams({ ...query, token })}`;
}
