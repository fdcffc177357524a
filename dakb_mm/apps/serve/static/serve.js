// The page of `dakb serve`: uploads images one at a time, and shows each prediction.
import { $, createElement, fetchJson, formatPercent } from "/shared/shared.js";

const OOD_WARNING = "Unfamiliar: this is like nothing in training, so do not rely on the answer.";
let lastUpload = Promise.resolve();

const createWarning = (message) => createElement("p", { className: "warning" }, message);

// Resolves to the elements that show the prediction for `file`.
async function predictFile(file) {
  const maxBytes = Number($("#files").dataset.maxBytes);
  if (file.size > maxBytes) throw new Error(`over the limit of ${maxBytes / 1e6} MB`);
  const prediction = await fetchJson("/predict?explain=1", { method: "POST", body: file });
  const ranks = prediction.top.map(({ class: name, probability }) => {
    const meter = createElement("meter", { value: probability });
    return createElement("p", { className: "rank" }, meter, formatPercent(probability), createElement("b", {}, name));
  });
  const warnings = prediction.unfamiliar ? [createWarning(OOD_WARNING)] : [];
  return [...warnings, ...ranks, createElement("img", { src: prediction.explanation, alt: "The explanation" })];
}

function uploadFiles(files) {
  const sections = [...files].map((file) => {
    const body = createElement("div", {}, "Looking…");
    lastUpload = lastUpload
      .then(() => predictFile(file))
      .catch((error) => [createWarning(`No answer: ${error.message}`)])
      .then((elements) => body.replaceChildren(...elements));
    return createElement("section", { className: "prediction" }, createElement("h2", {}, file.name), body);
  });
  $("#predictions").prepend(...sections);
}

$("#files").onchange = ({ target }) => {
  uploadFiles(target.files);
  target.value = "";
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  uploadFiles(event.dataTransfer.files);
};
