// The browser: a list of groups that can be searched, filtered and sorted, beside the chosen group.

const PAGE_OF_GROUPS = 100;
const rewardsOf = (group) => group.samples.flatMap((sample) => sample.reward ?? []);
const meanReward = (group) => sum(rewardsOf(group)) / rewardsOf(group).length;
const anySample = (test) => (group) => group.samples.some(test);

const FILTERS = [
  [() => true, "All groups"],
  [(group) => new Set(rewardsOf(group)).size > 1, "Rewards differ"],
  [
    (group) =>
      group.samples.some((sample) => sample.passes === false) && !group.samples.some((sample) => sample.passes),
    "None passed",
  ],
  [(group) => group.samples.every((sample) => sample.passes), "All passed"],
  [anySample((sample) => sample.is_cut), "Cut off"],
  [anySample((sample) => sample.error || sample.tool_errors), "Errors"],
  [anySample((sample) => sample.turns?.some((turn) => turn.parts.some(([kind]) => kind === "call"))), "Tool calls"],
];
// The group with the highest key comes first.
const ORDERS = [
  [(group) => group.step, "Newest"],
  [(group) => -group.step, "Oldest"],
  [meanReward, "Highest reward"],
  [(group) => -meanReward(group), "Lowest reward"],
  [largestAdvantage, "Largest advantage"],
  [(group) => extent(group.samples.map((sample) => sample.length))[1], "Longest"],
];

/** Show the groups of one prompt. `showBrowser` sets this for the samples that are on display. */
let browsePrompt;

function searchedText(group) {
  const ofSample = (sample) => [
    sample.text,
    sample.error,
    ...(sample.turns ?? []).flatMap((turn) => turn.parts.map(([, text]) => text)),
  ];
  group.searched ??= visible([group.text, ...group.samples.flatMap(ofSample)].map(plain).join("\n"));
  return group.searched;
}

function browserScope(split) {
  const { groups, candidates } = split.browser;
  const among =
    DATA.match == null
      ? `${counted(split.groups, "stored group")}`
      : `${counted(candidates, "group")} with \u201c${DATA.match}\u201d, out of ${integer(split.groups)} stored`;
  if (groups.length === candidates) return `The page holds all ${among}.`;
  const picked = [...Map.groupBy(groups, (group) => group.reason)].filter(([reason]) => reason !== "random");
  const reasons = picked.map(([reason, some]) => `${some.length} for \u201c${reason}\u201d`).join(", ");
  return [
    html("strong", `The page holds a sample: ${integer(groups.length)} of the ${among}. `),
    picked.length ? `It picked ${reasons}, and drew the rest at random. ` : "They were drawn at random. ",
    "The search covers only these. To search the whole run, write the page with pawl report --match TEXT.",
  ];
}

function groupButton(group, isSample, onclick) {
  const marks = html(
    "span.marks",
    group.samples.slice(0, 32).map((sample) => swatch(outcomeColour(sample))),
  );
  const reward = rewardsOf(group).length > 0 && html("span", `reward ${number(meanReward(group))}`);
  const reason = isSample && group.reason !== "random" && html("span.badge", group.reason);
  const heading = html("span.heading.quiet", html("span", `step ${group.step}`), reward, marks);
  return html(
    "button",
    { tabindex: -1, onclick },
    heading,
    html("span.clamp", reason && [reason, " "], brief(group.text, 140) || rowName(group)),
  );
}

function showBrowser(split) {
  const { candidates } = split.browser;
  const groups = split.browser.groups.toSorted((a, b) => largestAdvantage(b) - largestAdvantage(a)); // This breaks ties.
  const state = { pattern: null, filter: FILTERS[0][0], order: ORDERS[0][0], view: "marked", prompt: null };
  const list = html("div.card.groups", { role: "group", "aria-label": "Groups", onkeydown: step });
  const detail = html("div.stack.detail");
  const count = html("div.controls.quiet.count", { role: "status" });
  const more = html("button", { onclick: () => choose(buttons.length, true) }, "Show more");
  let found, buttons, chosen;

  function extendList() {
    const next = found.slice(buttons.length, buttons.length + PAGE_OF_GROUPS).map((group, offset) => {
      const index = buttons.length + offset;
      return groupButton(group, groups.length < candidates, () => choose(index));
    });
    buttons.push(...next);
    put(list, [next, more]);
    more.hidden = buttons.length === found.length;
  }

  function choose(index, takesFocus) {
    if (index >= buttons.length) extendList();
    if (buttons[chosen]) configure(buttons[chosen], { "aria-current": false, tabindex: -1 });
    chosen = index;
    configure(buttons[index], { "aria-current": true, tabindex: 0 });
    if (takesFocus) buttons[index].focus();
    highlight(fill(detail, groupDetail(found[index], state.view)), state.pattern);
  }

  function step(event) {
    const index = { ArrowUp: chosen - 1, ArrowDown: chosen + 1, Home: 0, End: buttons.length - 1 }[event.key];
    if (index === undefined) return;
    event.preventDefault();
    choose(clamp(index, 0, found.length - 1), true);
  }

  function update(changes) {
    const { pattern, filter, order, prompt } = Object.assign(state, changes);
    const isWanted = (group) =>
      (!prompt || group.prompt === prompt.prompt) && filter(group) && (!pattern || pattern.test(searchedText(group)));
    const keyed = groups.filter(isWanted).map((group) => [order(group), group]);
    found = keyed.sort(([a], [b]) => Number.isNaN(a) - Number.isNaN(b) || b - a).map(([, group]) => group);
    buttons = [];
    fill(list).hidden = !found.length;
    const clear =
      prompt &&
      html(
        "button",
        {
          onclick: () => {
            update({ prompt: null });
            search.focus();
          },
        },
        `Only ${rowName(prompt)} \u00d7`,
      );
    const key =
      found.some(anySample((sample) => !sample.untrained)) &&
      html("span", html("mark", html("span", "Trained"), html("span", " tokens")), " are marked.");
    fill(count, html("span", `${integer(found.length)} of ${counted(groups.length, "group")}`), clear, key);
    if (found.length) choose(0);
    else
      fill(
        detail,
        scope(
          prompt && !groups.some((group) => group.prompt === prompt.prompt)
            ? "The page holds no group of this prompt."
            : "No group matches.",
        ),
      );
  }

  function setView(view) {
    state.view = view;
    if (found.length) choose(chosen);
  }

  const literal = (text) => new RegExp(visible(text).replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "i");
  const search = searchBox("Search prompts and completions", (text) =>
    update({ pattern: text ? literal(text) : null }),
  );
  const hasTurns = groups.some(anySample((sample) => sample.turns));
  const views = [
    ["marked", hasTurns ? "Turns" : "Completion"],
    split.has_tokens && ["sequence", "All tokens"],
    ["text", hasTurns ? "Last reply" : "Plain text"],
  ];
  const filters = menu(
    "Show",
    FILTERS.filter(([test], index) => !index || groups.some(test)),
    null,
    (filter) => update({ filter }),
  );
  browsePrompt = (prompt) => {
    search.value = "";
    filters.lastChild.selectedIndex = 0;
    update({ prompt, pattern: null, filter: FILTERS[0][0] });
    goTo("browser");
  };
  fill(
    bodyOf("browser"),
    scope(
      browserScope(split),
      !split.has_tokens &&
        " The run's tokenizer was not on this machine, so whole replies are marked in place of tokens.",
    ),
    html(
      "div.controls",
      search,
      filters,
      menu("Order", ORDERS, null, (order) => update({ order })),
      menu("View", views.filter(Boolean), null, setView),
    ),
    count,
    html("div.browser", list, detail),
  );
  update();
}
