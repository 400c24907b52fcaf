// The start of the page, its bar, and the choice of whose samples it shows.

const SPLITS = [
  ["training", "Training"],
  ["held_out", "Held out"],
];

function showSamples(run, wanted) {
  const choices = SPLITS.filter(([name]) => run.splits[name]);
  const name = run.splits[wanted] ? wanted : choices[0][0];
  const split = run.splits[name];
  const runs = RUNS.filter((other) => Object.keys(other.splits).length).map((other) => [other, other.name]);
  const chooser = document.getElementById("chooser");
  const focused = [...chooser.querySelectorAll("select")].indexOf(document.activeElement);
  fill(
    chooser,
    RUNS.length > 1 && menu("Run", runs, run, (other) => showSamples(other, name)),
    menu("Samples", choices, name, (other) => showSamples(run, other)),
    html(
      "span.quiet",
      `${counted(split.samples, "sample")} in ${counted(split.groups, "group")}, from ${stepRange(split.steps)}`,
    ),
  );
  chooser.querySelectorAll("select")[focused]?.focus({ preventScroll: true });
  const gaps = [...split.gaps, "The figures below cover the samples that are stored."].map((gap) => html("p", gap));
  fill(document.getElementById("gaps"), split.gaps.length > 0 && html("div.notice", gaps));
  for (const show of [showPassRates, showUnsolved, showLengths, showBrowser]) show(split);
}

function showBar() {
  const sections = [...document.querySelectorAll("section")];
  // These are buttons, since a link within the page would reload it in MLflow's frame.
  fill(
    document.getElementById("contents"),
    sections.map(({ id, dataset }) => html("button", { onclick: () => goTo(id) }, dataset.name)),
  );
  const theme = document.getElementById("theme");
  theme.ariaPressed = matchMedia("(prefers-color-scheme: dark)").matches;
  theme.addEventListener("click", () => {
    theme.ariaPressed = theme.ariaPressed !== "true";
    document.documentElement.style.colorScheme = theme.ariaPressed === "true" ? "dark" : "light";
  });
  addEventListener("scroll", () => {
    tooltip.hidden = true;
  });
  addEventListener("keydown", (event) => {
    const search = document.querySelector("#browser input");
    if (event.key !== "/" || !search || event.target.matches("input[type=search]")) return;
    event.preventDefault();
    goTo("browser");
    search.focus();
  });
}

showOverview();
showCurves();
showStages();
const firstWithSamples = RUNS.find((run) => Object.keys(run.splits).length);
if (firstWithSamples) showSamples(firstWithSamples, "training");
else {
  const reason = RUNS.some((run) => run.is_on_policy)
    ? "No samples are stored yet."
    : "Offline training samples nothing, so there are no groups to show.";
  fill(document.getElementById("samples"), html("p.scope", reason)).style.marginTop = "28px";
}
showBar();
