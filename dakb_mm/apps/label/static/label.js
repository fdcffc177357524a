// The page of `dakb label`. A batch is not reordered or replaced until it is finished, so that no
// card moves or changes while the user works on it.
import { ClassPicker } from "./class_picker.js";
import { $, createElement, fetchJson, formatPercent } from "/shared/shared.js";

// For each queue, the hint above its cards, and the message when it is empty.
const QUEUE_HINTS = {
  unlabelled: ["Enter accepts a suggestion. Type a few letters for another class.", "No photo is left to label."],
  label_errors: ["The other photos contradict these labels. Keep each, or change it.", "No label looks wrong."],
  ood: ["These are unlike the labelled photos. A group may be a new class.", "No photo is unfamiliar."],
};
const POLL_INTERVAL_MS = 500;
const classPicker = new ClassPicker((name) => annotateSelection(() => name));
const skippedKeys = new Set();
const undoStack = [];
let queue = "unlabelled";
let groups = [];
let cards = [];
let cursor = 0;
let isRefitting = false;
let progress = { processed: 0, total: 0 };
let lastTask = Promise.resolve();

const isPending = (card) => !card.annotation && !skippedKeys.has(card.key);
const createImage = (card, size) => createElement("img", { src: `/images/${card.key}/${size}`, alt: card.name });
const createNote = (...children) => createElement("p", { className: "note" }, ...children);
const postJson = (url, body = {}) =>
  fetchJson(url, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });

// Returns the selected cards, or else the card at the cursor.
function getSelection() {
  const selected = cards.filter((card) => card.isSelected);
  return selected.length ? selected : cards.slice(cursor, cursor + 1);
}

function showError(message) {
  Object.assign($("#error"), { textContent: message, hidden: !message });
}

// Runs tasks sequentially, so that changes reach the server in the order in which they were made.
function enqueueTask(task) {
  lastTask = lastTask.then(task).catch((error) => showError(error.message)).then(renderPage);
}

function showClassCounts({ classes }) {
  classPicker.classes = classes;
  $("#labelled").textContent = classes.reduce((sum, [, count]) => sum + count, 0);
  $("#open-classes small").textContent = classes.length;
}

// Refits the model and updates the metrics, but leaves the current batch in place.
async function runQuery() {
  const shown = cards.filter(isPending).map((card) => card.key);
  const result = await postJson("/query", { shown, skipped: [...skippedKeys] });
  const { accuracy, notes, counts, read_errors: readErrors } = result;
  showClassCounts(result);
  const interval = accuracy ? ` (${formatPercent(accuracy[1])} to ${formatPercent(accuracy[2])})` : "";
  $("#accuracy").textContent = accuracy ? formatPercent(accuracy[0]) : "–";
  $("#interval").textContent = `expected accuracy${interval}`;
  $("#accepted").textContent = result.accepted_count ?? "–";
  $("#precision").textContent = `of ${counts.unlabelled} could be accepted at ${+(100 * result.precision).toFixed(2)}%`;
  const lines = notes.length ? notes : ["There are figures once two classes have photos."];
  $("#notes").textContent = [...lines, ...readErrors.map((line) => `Left out: ${line}`)].join("\n");
  $("#open-help").textContent = readErrors.length ? `Help (${readErrors.length} unreadable)` : "Help";
  for (const name in counts) $(`[data-queue=${name}] small`).textContent = counts[name];
  for (const card of cards) if (!card.predictions.length) card.predictions = result.predictions[card.key] ?? [];
  return result;
}

function loadNextBatch(queueName = queue) {
  isRefitting = true;
  renderPage();
  enqueueTask(async () => {
    const result = await runQuery().finally(() => (isRefitting = false));
    showBatch(queueName, result.queues[queueName], 0);
  });
}

function showBatch(queueName, newGroups, cursorIndex) {
  queue = queueName;
  groups = newGroups;
  cards = newGroups.flat();
  const sections = groups.map((group, index) => {
    const onclick = () => selectCards((card) => group.includes(card));
    const button = queue === "ood" && createElement("button", { onclick }, `Select group ${index + 1}`);
    const cardGrid = createElement("div", { className: "cards" }, ...group.map(createCardElement));
    return createElement("section", {}, button, cardGrid);
  });
  $("#grid").replaceChildren(createNote(QUEUE_HINTS[queue][cards.length ? 0 : 1]), ...sections);
  moveCursor(cursorIndex);
  if (!cursorIndex) $("#grid").scrollTop = 0;
}

function createCardElement(card) {
  const onclick = (event) => {
    const index = cards.indexOf(card);
    if (event.shiftKey) {
      for (const other of cards.slice(Math.min(index, cursor), Math.max(index, cursor) + 1)) other.isSelected = true;
    } else if (event.target === card.checkbox || event.ctrlKey || event.metaKey) {
      card.isSelected = !card.isSelected;
    } else if (event.target.tagName === "IMG") {
      $("#detail").hidden = false;
    }
    moveCursor(index);
  };
  card.checkbox = createElement("input", { type: "checkbox", tabIndex: -1, ariaLabel: `Select ${card.name}` });
  card.caption = createElement("figcaption");
  const children = [createImage(card, "small"), card.checkbox, card.caption];
  card.element = createElement("figure", { onclick, title: card.name }, ...children);
  return card.element;
}

function createCaption(card) {
  if (card.annotation) return [createElement("b", {}, `✓ ${card.annotation}`)];
  if (skippedKeys.has(card.key)) return [createElement("span", {}, "Skipped")];
  const label = card.label ? [createElement("span", { className: "existing-label" }, `Labelled ${card.label}`)] : [];
  const [name, probability] = card.predictions[0] ?? [];
  if (!name) return [...label, "–"];
  return [...label, createElement("b", {}, `${name}?`), createElement("small", {}, formatPercent(probability))];
}

function renderPage() {
  cards.forEach((card, index) => {
    const states = { card: true, current: index === cursor, selected: card.isSelected, done: !isPending(card) };
    card.element.className = Object.keys(states).filter((state) => states[state]).join(" ");
    card.checkbox.checked = Boolean(card.isSelected);
    card.caption.replaceChildren(...createCaption(card));
  });
  for (const name in QUEUE_HINTS) $(`[data-queue=${name}]`).ariaCurrent = name === queue;
  const selection = getSelection();
  const { processed, total } = progress;
  const progressText = processed < total ? `Reading photos: ${processed} of ${total}` : "";
  $("#status").textContent = isRefitting ? "Learning…" : progressText;
  $("main").ariaBusy = isRefitting;
  $("#class-input").placeholder = `Type a class for ${selection.length > 1 ? `${selection.length} photos` : "this photo"}`;
  $("#keep").hidden = queue !== "label_errors";
  $("#undo").disabled = !undoStack.length;
  classPicker.predictedClasses = selection.flatMap((card) => card.predictions.map(([name]) => name));
}

function moveCursor(index) {
  cursor = Math.max(0, Math.min(index, cards.length - 1));
  cards[cursor]?.element.scrollIntoView({ block: "nearest" });
  if (!cards.length) $("#detail").hidden = true;
  if (!$("#detail").hidden) showDetail(cards[cursor]).catch((error) => showError(error.message));
  renderPage();
}

function createClassButton(name, ...children) {
  return createElement("button", { onclick: () => annotateSelection(() => name) }, name, ...children);
}

async function showDetail(card) {
  const buttons = card.predictions.map(([name, probability]) =>
    createClassButton(name, " ", createElement("small", {}, formatPercent(probability))));
  const label = card.annotation ?? card.label;
  const caption = createElement("figcaption", {}, createNote(card.name, label && `, labelled ${label}`), ...buttons);
  $("#detail figure").replaceChildren(createImage(card, "large"), caption);
  $("#neighbours").replaceChildren();
  const neighbours = await fetchJson(`/images/${card.key}/neighbours`);
  if (card !== cards[cursor]) return;
  const figures = neighbours
    .filter((neighbour) => neighbour.label)
    .map((neighbour) => createElement("figure", {}, createImage(neighbour, "small"), createClassButton(neighbour.label)));
  const title = figures.length ? "The most similar labelled photos" : "Similar photos appear once some are labelled.";
  $("#neighbours").replaceChildren(createNote(title), ...figures);
}

function selectCards(predicate) {
  for (const card of cards) card.isSelected = isPending(card) && predicate(card);
  renderPage();
}

const selectAll = () => selectCards(() => true);
const clearSelection = () => selectCards(() => false);

// Pushes `revert` on the undo stack, and moves to the next pending card or the next batch.
function finishAction(revert) {
  undoStack.push({ queue, groups, cursor, revert });
  showError("");
  clearSelection();
  const nextCard = [...cards.slice(cursor), ...cards].find(isPending);
  if (nextCard) moveCursor(cards.indexOf(nextCard));
  else loadNextBatch();
}

// Shows the labels at once, and reverts them if the server fails to save them.
function annotateSelection(getLabel) {
  const targets = getSelection().filter(getLabel);
  if (isRefitting || !targets.length) return;
  const labels = targets.map(getLabel);
  const previousLabels = targets.map((card) => card.annotation);
  const setAnnotations = (names) => targets.forEach((card, index) => (card.annotation = names[index]));
  const body = {
    keys: targets.map((card) => card.key),
    labels,
    is_random: targets.map((card) => card.is_random),
    is_confirmed: queue === "label_errors",
  };
  let undoToken;
  setAnnotations(labels);
  enqueueTask(async () => {
    const result = await postJson("/annotations", body).catch((error) => {
      setAnnotations(previousLabels);
      throw new Error(`Not saved. ${error.message}`);
    });
    undoToken = result.undo_token;
    showClassCounts(result);
  });
  finishAction(async () => {
    if (undoToken) showClassCounts(await postJson(`/undo/${undoToken}`));
    setAnnotations(previousLabels);
  });
}

function skipSelection() {
  const keys = getSelection().filter(isPending).map((card) => card.key);
  if (isRefitting || !keys.length) return;
  keys.forEach((key) => skippedKeys.add(key));
  finishAction(() => keys.forEach((key) => skippedKeys.delete(key)));
}

function undoAction() {
  const action = undoStack.pop();
  if (!action) return;
  enqueueTask(async () => {
    await action.revert();
    if (action.groups === groups) moveCursor(action.cursor);
    else showBatch(action.queue, action.groups, action.cursor);
  });
}

function acceptSuggestion() {
  if (classPicker.matches.length) classPicker.selectMatch();
  else annotateSelection((card) => card.annotation ?? card.predictions[0]?.[0]);
}

function keepLabel() {
  annotateSelection((card) => card.label);
}

function toggleDetail() {
  $("#detail").hidden = !$("#detail").hidden;
  moveCursor(cursor);
}

function skipBatch() {
  for (const card of cards.filter(isPending)) skippedKeys.add(card.key);
  loadNextBatch();
}

function closeDetailOrClearSelection() {
  if ($("#detail").hidden) clearSelection();
  else $("#detail").hidden = true;
}

function getKeyHandler(event) {
  const isTyping = Boolean($("#class-input").value);
  if (event.ctrlKey || event.metaKey) return !isTyping && { z: undoAction, a: selectAll }[event.key];
  if (isTyping) {
    return {
      Enter: acceptSuggestion,
      Escape: () => classPicker.clearInput(),
      ArrowDown: () => classPicker.highlightMatch(classPicker.activeIndex + 1),
      ArrowUp: () => classPicker.highlightMatch(classPicker.activeIndex - 1),
    }[event.key];
  }
  if (!cards.length) return null;
  const columnCount = getComputedStyle(cards[cursor].element.parentNode).gridTemplateColumns.split(" ").length;
  const createMoveHandler = (offset) => () => {
    if (event.shiftKey) cards[cursor].isSelected = true;
    moveCursor(cursor + offset);
    if (event.shiftKey) cards[cursor].isSelected = true;
  };
  return {
    Enter: event.shiftKey ? toggleDetail : acceptSuggestion,
    " ": () => (cards[cursor].isSelected = !cards[cursor].isSelected),
    "=": queue === "label_errors" && keepLabel,
    Delete: skipSelection,
    Escape: closeDetailOrClearSelection,
    ArrowLeft: createMoveHandler(-1),
    ArrowRight: createMoveHandler(1),
    ArrowUp: createMoveHandler(-columnCount),
    ArrowDown: createMoveHandler(columnCount),
  }[event.key];
}

document.onkeydown = (event) => {
  const pressesButton = event.target.tagName === "BUTTON" && ["Enter", " "].includes(event.key);
  if ($("dialog[open]") || event.isComposing || pressesButton) return;
  const handler = getKeyHandler(event);
  if (handler) {
    event.preventDefault();
    // Ignore auto-repeat, which would label images that the user has not seen.
    if (!event.repeat || event.key.startsWith("Arrow")) handler();
    renderPage();
  } else if (event.key.length === 1 && !event.ctrlKey && !event.metaKey) $("#class-input").focus();
};
// Keep a clicked button from taking the focus, so that Enter accepts instead of pressing it again.
document.onmousedown = (event) => event.target.closest("button") && !$("dialog[open]") && event.preventDefault();

function openClassDialog() {
  $("#class-names").value = classPicker.classes.map(([name]) => `${name}\n`).join("");
  $("#classes").showModal();
}

function saveClassNames() {
  const names = $("#class-names").value.split("\n").filter((name) => name.trim());
  enqueueTask(() => postJson("/classes", { names }));
  loadNextBatch();
}

const clickHandlers = {
  accept: acceptSuggestion,
  keep: keepLabel,
  skip: skipSelection,
  undo: undoAction,
  "select-all": selectAll,
  "next-batch": skipBatch,
  "close-detail": closeDetailOrClearSelection,
  "open-classes": openClassDialog,
  "save-classes": saveClassNames,
  "open-help": () => $("#help").showModal(),
};
for (const id in clickHandlers) $(`#${id}`).onclick = clickHandlers[id];
for (const name in QUEUE_HINTS) $(`[data-queue=${name}]`).onclick = () => loadNextBatch(name);

// Refits each time the number of processed images has doubled, and when extraction is complete.
async function pollProgress(processedAtLastQuery) {
  progress = await fetchJson("/progress");
  $("#total").textContent = `of ${progress.total} labelled`;
  renderPage();
  const isDone = progress.processed === progress.total;
  if (isDone || progress.processed > 2 * processedAtLastQuery) {
    processedAtLastQuery = progress.processed;
    const result = await runQuery();
    if (!cards.length && !isRefitting) showBatch(queue, result.queues[queue], 0);
    renderPage();
  }
  if (progress.error) {
    showError(`Reading the photos stopped: ${progress.error}`);
  } else if (!isDone) {
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
    await pollProgress(processedAtLastQuery);
  }
}

loadNextBatch();
enqueueTask(() => {
  if (!classPicker.classes.length) openClassDialog();
  pollProgress(0).catch((error) => showError(error.message));
});
