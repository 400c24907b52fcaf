// One group: its prompt, and each sample's grade, advantage and tokens or turns.

/** Wrap what the policy sampled: as a mark if it was in the loss, and otherwise underlined. */
const sampled = (sample, children) => html(sample.untrained ? "span.untrained" : "mark", children);

function token(text) {
  if (typeof text === "number") return omission(text, "token");
  return html(
    "span",
    text.split("\n").map((line, index) => [index > 0 && [html("span.line-end"), "\n"], line]),
  );
}

function tokenView(group, sample, withPrompt) {
  const spans = withPrompt ? [...group.opening, ...sample.spans] : sample.spans;
  const first = withPrompt
    ? 0
    : Math.max(
        spans.findIndex((span) => span.sampled),
        0,
      );
  return html(
    "div.text",
    spans.slice(first).map((span) => {
      if (span.restart) return html("span.omitted", "A new conversation begins here");
      return span.sampled ? sampled(sample, span.sampled.map(token)) : html("span.quiet", whole(span.given));
    }),
  );
}

function turnView(sample) {
  // Replies that the dataset put before the episode were not sampled.
  const replies = sample.turns.filter((turn) => turn.role === "assistant");
  return sample.turns.map((turn) => {
    const isSampled = replies.indexOf(turn) >= (sample.given_replies ?? 0);
    const parts = turn.parts.map(([kind, text]) => {
      const style = turn.role === "tool" ? ".result" : ({ call: ".call", reasoning: ".reasoning" }[kind] ?? "");
      return html(`div.text${style}`, isSampled ? sampled(sample, whole(text)) : whole(text));
    });
    return html(
      "div.turn",
      html("div.quiet", turn.role === "tool" ? "tool result" : turn.role, turn.name && html("div", turn.name)),
      html("div", parts),
    );
  });
}

function sampleBody(group, sample, view) {
  if (sample.spans && (view === "sequence" || (view === "marked" && !sample.turns)))
    return tokenView(group, sample, view === "sequence");
  if (sample.turns && view !== "text") return turnView(sample);
  if (!sample.text) return html("div.text.quiet", "(The text is empty.)");
  return html("div.text", view === "text" ? whole(sample.text) : sampled(sample, whole(sample.text)));
}

const largestAdvantage = (group) => extent(group.samples.map((sample) => Math.abs(sample.advantage ?? 0)))[1];

function advantageOf(sample, largest) {
  if (sample.advantage == null) return null;
  const isUp = sample.advantage > 0;
  const style = {
    width: `${(50 * Math.abs(sample.advantage)) / (largest || 1)}%`,
    [isUp ? "left" : "right"]: "50%",
    background: isUp ? "var(--good)" : "var(--bad)",
  };
  const value = html(
    `strong${sample.advantage ? (isUp ? ".good" : ".bad") : ""}`,
    `${isUp ? "+" : ""}${number(sample.advantage)}`,
  );
  return html("span", "advantage ", value, html("span.advantage", html("span", { style })));
}

const outcomeColour = (sample) =>
  sample.passes == null ? "var(--line)" : sample.passes ? "var(--all)" : "var(--none)";

function sampleCard(group, sample, view, largest) {
  const outcome = sample.passes == null ? "not judged" : sample.passes ? "passed" : "did not pass";
  const heading = html(
    "div.heading",
    html("span", swatch(outcomeColour(sample)), outcome),
    sample.reward != null && html("span", "reward ", html("strong", number(sample.reward, 4))),
    advantageOf(sample, largest),
    html("span.quiet", counted(sample.length, "token")),
    sample.is_cut && html("span.badge.bad", "cut off"),
    sample.tool_errors > 0 && html("span.badge.bad", counted(sample.tool_errors, "tool error")),
    sample.untrained && html("span.badge", `not trained: ${sample.untrained}`),
    sample.values?.map(([name, value]) =>
      html(
        "span.quiet",
        html("bdi", name),
        " ",
        html("bdi", typeof value === "number" ? number(value) : plain(value ?? "\u2013")),
      ),
    ),
    html("span.quiet.marks", `sample ${sample.id}`),
  );
  return html(
    "article.card.sample",
    heading,
    sample.error && html("div.text.bad", whole(sample.error)),
    sampleBody(group, sample, view),
  );
}

function groupDetail(group, view) {
  const largest = largestAdvantage(group);
  const best = (sample) => sample.reward ?? -Number.MAX_VALUE;
  return [
    html(
      "div.card",
      html(
        "div.heading",
        html("h3", `Step ${group.step}, group ${group.id}`),
        html("button.link", { onclick: () => browsePrompt(group) }, `All groups of ${rowName(group)}`),
        group.images > 0 && html("span.quiet", `${counted(group.images, "image")}, not shown`),
      ),
      html("div.text", whole(group.text)),
    ),
    group.samples.toSorted((a, b) => best(b) - best(a)).map((sample) => sampleCard(group, sample, view, largest)),
    group.omitted > 0 && omission(group.omitted, "further sample"),
  ];
}

/** Highlight the matches in each text, where one may span several tokens. */
function highlight(root, pattern) {
  const ranges = [];
  for (const block of pattern ? root.querySelectorAll(".text") : []) {
    const walker = document.createTreeWalker(block, NodeFilter.SHOW_TEXT);
    const nodes = [];
    let text = "";
    while (walker.nextNode()) {
      nodes.push([walker.currentNode, text.length]);
      text += walker.currentNode.data;
    }
    const place = (offset) => {
      const [node, start] = nodes.findLast(([, first]) => first <= offset);
      return [node, offset - start];
    };
    for (const found of [...text.matchAll(new RegExp(pattern, "gi"))].slice(0, 100)) {
      const range = new Range();
      range.setStart(...place(found.index));
      range.setEnd(...place(found.index + found[0].length));
      ranges.push(range);
    }
  }
  CSS.highlights?.set("match", new Highlight(...ranges));
}
