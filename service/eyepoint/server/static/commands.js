/**
 * @file Shows the shell command that gives the same result as the page.
 * A command refers only to files that the user has or can save.
 */

import { getElement } from "./dom.js";

/**
 * @param {File} file
 * @param {"disk" | "sample" | "clipboard"} fileSource
 * @param {string} apiKey If it is not empty, the command reads the key from the environment.
 */
export function showCurlCommand(file, fileSource, method, apiKey) {
  const headerOption = apiKey ? ' -H "Authorization: Bearer $EYEPOINT_API_KEY"' : "";
  const formatUpload = (body) => `curl${headerOption} --data-binary ${body} ${quoteUrl(`locate?method=${method}`)}`;
  if (fileSource === "sample") showCommand(`curl -s ${quoteUrl("static/sample.jpg")} | ${formatUpload("@-")}`);
  else showCommand(formatUpload(quoteArgument(`@${file.name}`)));
  if (fileSource === "clipboard") showSaveLink(file);
}

export function showTrackCommand(method) {
  showCommand(`eyepoint track 0 --method ${method} --url ${quoteUrl(".")}`);
}

function showCommand(command) {
  getElement("command").textContent = command;
  getElement("copy").textContent = "Copy";
  const saveLink = getElement("save");
  saveLink.hidden = true;
  URL.revokeObjectURL(saveLink.href);
}

function showSaveLink(file) {
  Object.assign(getElement("save"), {
    href: URL.createObjectURL(file),
    download: file.name,
    textContent: `First save the photo as ${file.name}`,
    hidden: false,
  });
}

/** Quotes `text` as one argument for a POSIX shell. */
function quoteArgument(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

/** Resolves `path` against the page's URL, and quotes it for a shell. */
function quoteUrl(path) {
  return quoteArgument(new URL(path, location.href).href);
}

getElement("copy").onclick = () => {
  // `navigator.clipboard` is undefined on a page that is served without TLS.
  getSelection().selectAllChildren(getElement("command"));
  getElement("copy").textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
};
