// DOM and HTTP helpers for both pages.
export const $ = (selector) => document.querySelector(selector);
export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;

// String children become text nodes, so no name is ever parsed as HTML. Falsy children are skipped.
export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

// Resolves to the response's JSON body, or rejects with a message for the user.
export async function fetchJson(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("The server does not answer. Is dakb still running?");
  });
  const body = await response.json().catch(() => ({ error: response.statusText }));
  if (!response.ok) throw new Error(body.error);
  return body;
}
