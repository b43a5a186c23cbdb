/** @file DOM helpers shared by the page's modules. */

export function getElement(id) {
  return document.getElementById(id);
}

/** Sets an element's text only if it differs, since a screen reader announces every assignment. */
export function updateText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}
