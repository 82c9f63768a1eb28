// Searching for words in any order, ignoring case, accents and punctuation.

const PREVIEW_ROW_COUNT = 10;
// NFKD does not decompose these letters.
const TRANSLITERATIONS = { ß: "ss", æ: "ae", œ: "oe", ø: "o", ł: "l", đ: "d", ı: "i", ς: "σ", "&": " and " };
const ROMAN_NUMERALS = ["ii", "iii", "iv", "v", "vi", "vii", "viii", "ix", "x"];

const formatCount = (number) => number.toLocaleString("en", { maximumFractionDigits: 2 });

function tokenize(text) {
  const normalized = text.normalize("NFKD").toLowerCase().replace(/[\p{M}'’]/gu, "")
    .replace(/[ßæœøłđıς&]/g, (letter) => TRANSLITERATIONS[letter]);
  return normalized.match(/\p{L}+|\p{N}+|\p{So}/gu) ?? [];
}

// Split "Title [id]". A name with no title is its own id.
function parseName(name) {
  const [, title = name, id = name] = name.match(/^(.*) \[(.*)\]$/s) ?? [];
  return { title, id };
}

// Return a function from a query to the indices of the matching names, best first.
// A number must equal a whole token of the title, and an id must equal the whole query.
function createSearch(names) {
  let entries;
  return (query) => {
    const terms = tokenize(query), text = query.trim();
    if (!terms.length) return [...names.keys()].filter((index) => names[index].includes(text));
    entries ??= names.map((name, index) => {
      const { title, id } = parseName(name), tokens = tokenize(title);
      const numerals = ROMAN_NUMERALS.flatMap((numeral, offset) => (tokens.includes(numeral) ? [`${offset + 2}`] : []));
      return { index, exact: [name, title, id], tokens: [...tokens, ...numerals], joined: tokens.join("") };
    });
    const scoreEntry = ({ exact, tokens, joined }) => {
      if (exact.includes(text)) return Infinity;
      const isMatch = terms.every((term) => (/^\p{N}/u.test(term) ? tokens : joined).includes(term));
      return isMatch ? terms.filter((term) => tokens.includes(term)).length : -1;
    };
    return entries
      .map((entry) => ({ index: entry.index, score: scoreEntry(entry) }))
      .filter(({ score }) => score >= 0)
      .sort((first, second) => second.score - first.score || 0)
      .map(({ index }) => index);
  };
}

// After Back, a browser may restore the value of an input without an input event.
function onSearch(input, update) {
  input.addEventListener("input", update);
  addEventListener("pageshow", () => setTimeout(update));
  update();
}

// Browsers signal printing by events, by the media query, or by both.
function onPrintChange(update) {
  addEventListener("beforeprint", () => update(true));
  addEventListener("afterprint", () => update(false));
  matchMedia("print").addEventListener("change", ({ matches }) => update(matches));
}

function initializeSearchTable(container) {
  const [input, status, button, table] = ["input", "[role=status]", "button", "table"]
    .map((selector) => container.querySelector(selector));
  const rows = [...table.tBodies[0].rows];
  const getLabel = (row) => [...row.cells].slice(0, table.dataset.textColumns).map((cell) => cell.textContent).join(" ");
  const search = createSearch(rows.map(getLabel));
  let isExpanded = false;

  function showRows(indices) {
    const body = document.createElement("tbody");
    for (const index of indices) body.append(rows[index]);
    table.tBodies[0].replaceWith(body);
  }

  function update() {
    const matches = search(input.value), visible = isExpanded ? matches : matches.slice(0, PREVIEW_ROW_COUNT);
    showRows(visible);
    status.textContent = matches.length ? `Showing ${formatCount(visible.length)} of ${formatCount(matches.length)}.` : "Nothing matches.";
    button.hidden = matches.length <= PREVIEW_ROW_COUNT;
    button.textContent = isExpanded ? "Show fewer" : `Show all ${formatCount(matches.length)}`;
  }

  input.parentElement.hidden = status.hidden = rows.length <= PREVIEW_ROW_COUNT;
  button.addEventListener("click", () => {
    isExpanded = !isExpanded;
    update();
    if (!isExpanded) container.scrollIntoView();
  });
  onSearch(input, update);
  onPrintChange((isPrinting) => (isPrinting ? showRows(rows.keys()) : update()));
}
