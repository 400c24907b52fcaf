// Elements, text and numbers. All text reaches the page through `put`, as text nodes.

const DATA = JSON.parse(document.getElementById("data").textContent);
const RUNS = DATA.runs;

// Characters that would be invisible, or would reorder the text around them.
const UNSEEN = /[^\P{Cc}\n\t]|[\p{Cs}\p{Bidi_Control}\u200b\u2028\u2029\u2060\ufeff\u{e0000}-\u{e007f}]/gu;

function visible(text) {
  return text.replace(
    UNSEEN,
    (found) => `\u27e8U+${found.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}\u27e9`,
  );
}

function put(parent, children) {
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) parent.append(child);
    else if (child || child === 0) parent.append(visible(String(child)));
  }
  return parent;
}

function fill(parent, ...children) {
  parent.replaceChildren();
  return put(parent, children);
}

function configure(node, settings) {
  for (const [name, value] of Object.entries(settings)) {
    if (name === "style") Object.assign(node.style, value);
    else if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, visible(String(value)));
  }
  return node;
}

/** Make an element from a name such as `p.quiet`, optional attributes, and children. */
function html(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  if (children[0]?.constructor === Object) configure(node, children.shift());
  return put(node, children);
}

function svg(tag, settings, ...children) {
  return put(configure(document.createElementNS("http://www.w3.org/2000/svg", tag), settings), children);
}

const bodyOf = (id) => document.querySelector(`#${id} > div`);

function goTo(id) {
  const section = document.getElementById(id);
  configure(section.firstElementChild, { tabindex: -1 }).focus({ preventScroll: true });
  section.scrollIntoView();
}

// A long text is stored as its start, the number of characters that are left out, and its end.
const plain = (text) => (Array.isArray(text) ? `${text[0]} \u2026 ${text[2]}` : (text ?? ""));
const omission = (amount, unit) => html("span.omitted", `${counted(amount, unit)} left out here`);
const whole = (text) => (Array.isArray(text) ? [text[0], omission(text[1], "character"), text[2]] : text);

function brief(text, limit) {
  const line = plain(text)
    .slice(0, 4 * limit)
    .replace(/\s+/g, " ")
    .trim();
  return [...line].length > limit ? `${[...line].slice(0, limit).join("")}\u2026` : line;
}

const integer = (value) => Math.round(value).toLocaleString("en-US");
const counted = (amount, unit) => `${integer(amount)} ${unit}${amount === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const extent = (values) =>
  values.reduce(([low, high], x) => [Math.min(low, x), Math.max(high, x)], [Infinity, -Infinity]);
const stepRange = ([first, last]) => (first === last ? `step ${first}` : `steps ${first} to ${last}`);
const sentence = (text) => text[0].toUpperCase() + text.slice(1);

/** Format a share. One that is nearly none or all is never rounded to that. */
function percent(share) {
  if (share > 0 && share < 0.005) return "<1%";
  return share < 1 && share >= 0.995 ? ">99%" : `${Math.round(100 * share)}%`;
}

function number(value, digits = 3) {
  if (value == null) return "\u2013";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return Number(value.toPrecision(digits)).toExponential();
  return size >= 10 ** digits ? integer(value) : String(Number(value.toPrecision(digits)));
}

function duration(seconds) {
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

const swatch = (background) => html("span.swatch", { style: { background } });
const scope = (...text) => html("p.scope", text);
const field = (label, control) => html("label", html("span", label), configure(control, { "aria-label": label }));

/** Make a labelled menu of `[value, text]` pairs. */
function menu(label, choices, current, onChange) {
  const options = choices.map(([, text]) => html("option", text));
  const select = html("select", { onchange: () => onChange(choices[select.selectedIndex][0]) }, options);
  select.selectedIndex = Math.max(
    choices.findIndex(([value]) => value === current),
    0,
  );
  return field(label, select);
}

function checkbox(label, checked, onChange) {
  const box = html("input", { type: "checkbox", onchange: () => onChange(box.checked) });
  box.checked = checked;
  return html("label", box, label);
}

function searchBox(label, onInput) {
  const box = html("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    oninput: () => onInput(box.value),
  });
  return box;
}

function table(label, headings, rows) {
  const head = html(
    "thead",
    html(
      "tr",
      headings.map((heading) => html("th", { scope: "col" }, heading)),
    ),
  );
  const body = html(
    "tbody",
    rows.map((cells) =>
      html(
        "tr",
        cells.map((cell) => html("td", cell)),
      ),
    ),
  );
  return html("div.card.table", { tabindex: 0, role: "group", "aria-label": label }, html("table", head, body));
}

/** Return the stroke of a run's curves. Runs past the eighth repeat the colours with dashes. */
function strokeOf(run) {
  const index = RUNS.indexOf(run);
  return { stroke: `var(--series-${index % 8})`, strokeDasharray: ["none", "6 4", "1 4", "8 4 1 4"][(index >> 3) % 4] };
}

function runName(run) {
  const line = svg("line", { x1: 0, x2: 18, y1: 4, y2: 4, "stroke-width": 3, style: strokeOf(run) });
  return html("span.run-name", svg("svg", { width: 18, height: 8, "aria-hidden": true }, line), run.name);
}
