// An autocomplete input that selects an existing class or adds a new one.
import { $, createElement } from "/shared/shared.js";

const MAX_MATCHES = 8;
const normalizeText = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();

// Returns 3 for an exact match, 2 for a prefix, 1 for word prefixes, 0 for a substring, or else -1.
function scoreMatch(name, query) {
  const words = name.split(/[^\p{L}\p{N}]+/u);
  const matchesWordPrefixes = query.split(/\s+/).every((prefix) => words.some((word) => word.startsWith(prefix)));
  return [name.includes(query), matchesWordPrefixes, name.startsWith(query), name === query].lastIndexOf(true);
}

export class ClassPicker {
  classes = []; // [name, sample count] pairs.
  predictedClasses = []; // These rank first among equally good matches.
  matches = [];

  constructor(onSelect) {
    this.onSelect = onSelect;
    $("#class-input").oninput = () => this.updateMatches();
  }

  updateMatches() {
    const query = $("#class-input").value.trim();
    const scored = this.classes.map(([name, count]) => {
      const score = scoreMatch(normalizeText(name), normalizeText(query));
      return { name, note: `${count}`, score: score + (this.predictedClasses.includes(name) ? 0.5 : 0) };
    });
    const existing = scored.filter(({ score }) => score >= 0).sort((a, b) => b.score - a.score);
    const isNew = !this.classes.some(([name]) => name.toLowerCase() === query.toLowerCase());
    const added = isNew ? [{ name: query, note: "new class" }] : [];
    this.matches = query ? [...existing.slice(0, MAX_MATCHES), ...added] : [];
    this.highlightMatch(0);
  }

  highlightMatch(matchIndex) {
    this.activeIndex = (matchIndex + this.matches.length) % this.matches.length;
    const options = this.matches.map(({ name, note }, index) => {
      const onclick = () => this.selectMatch(index);
      const properties = { role: "option", ariaSelected: index === this.activeIndex, onclick };
      return createElement("div", properties, name, createElement("small", {}, note));
    });
    $("#matches").replaceChildren(...options);
    $("#matches").hidden = !options.length;
  }

  selectMatch(index = this.activeIndex) {
    const { name } = this.matches[index];
    this.clearInput();
    this.onSelect(name);
  }

  clearInput() {
    $("#class-input").value = "";
    this.updateMatches();
  }
}
