// Hides the traces that do not match the filter form. It reads model text and never writes it.

const form = document.querySelector("#filter");
const traces = [...document.querySelectorAll(".trace")].map((element) => ({
  element,
  text: element.textContent.toLowerCase(),
  labelsByOutcome: JSON.parse(element.dataset.outcomes),
}));

function applyFilter() {
  const { source, outcome, policy, query } = Object.fromEntries(new FormData(form));
  for (const { element, text, labelsByOutcome } of traces) {
    const labels = labelsByOutcome[outcome || "stopped"];
    const matchesOutcome = policy ? labels.includes(policy) : !outcome || labels.length > 0;
    const matchesSource = !source || element.dataset.source === source;
    element.hidden = !(matchesSource && matchesOutcome && text.includes(query.toLowerCase()));
  }
  const matchCount = traces.filter(({ element }) => !element.hidden).length;
  form.querySelector("output").textContent = `${matchCount} of ${traces.length} match`;
}

form.addEventListener("input", applyFilter);
form.addEventListener("submit", (event) => event.preventDefault());
applyFilter();
