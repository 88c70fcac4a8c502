// The panel of one policy. Model text enters the page only as text nodes.

import { streamChat } from "./api.js";
import { renderSettingsForm } from "./settings.js";

function createSvgElement(name, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return element;
}

const sumAttributions = ({ circuit }) => circuit && Object.values(circuit).reduce((sum, logit) => sum + logit);

/** Each curve has a label, its `early_stop` field, a value accessor and a minimum for its y-axis limit. */
const CURVES = [
  ["confidence", "trace", (probe) => probe.confidence, 1],
  ["stop margin", "trace", (probe) => probe.margin, 10],
  ["the circuit after each stated answer", "trace", sumAttributions, 10],
  ["the circuit at each new line", "readings", sumAttributions, 10],
];

const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function createProbeMark(probe, isStop) {
  const mark = document.createElement("mark");
  const metrics = [["confidence", probe.confidence, 3], ["stop margin", probe.margin, 1], ["watched MLPs", sumAttributions(probe), 1]];
  const labels = metrics.filter(([, value]) => value !== undefined).map(([name, value, digits]) => `${name} ${value.toFixed(digits)}`);
  mark.textContent = [`probe: ${probe.answer ?? "no answer"}`, ...labels, ...(probe.whole ? ["whole"] : [])].join(", ");
  mark.classList.toggle("stop", isStop);
  return mark;
}

function createDraftMark({ format, accepted, rejection, tokens, confidence, text }) {
  const [details, summary] = ["details", "summary"].map((name) => document.createElement(name));
  const outcome = accepted ? "accepted" : `rejected${rejection ? ` (${rejection})` : ""}`;
  const labels = [format, formatCount(tokens, "token"), confidence != null && `confidence ${confidence.toFixed(3)}`];
  summary.textContent = `draft ${outcome}: ${labels.filter(Boolean).join(", ")}`;
  details.className = `draft ${accepted ? "accepted" : "rejected"}`;
  details.append(summary, text ?? "");
  return details;
}

/** Returns the position and the element of each probe and draft, in order of position. */
function createMarks({ trace = [], draft_trace = [], reason }) {
  const isProbeStop = ["confident", "agreement", "circuit"].includes(reason) && !draft_trace.some(({ accepted }) => accepted);
  return [
    ...trace.map((probe) => [probe.position, createProbeMark(probe, isProbeStop && probe === trace.at(-1))]),
    ...draft_trace.map((draft) => [draft.position, createDraftMark(draft)]),
  ].sort(([first], [second]) => first - second);
}

export class PolicyPanel {
  constructor(policies, selectedName) {
    this.root = document.querySelector("#panel").content.firstElementChild.cloneNode(true);
    this.select = this.findElement("select");
    this.select.append(...policies.map(({ name }) => new Option(name, name, false, name === selectedName)));
    this.select.onchange = () => {
      const policy = policies[this.select.selectedIndex];
      this.findElement(".description").textContent = policy.description;
      this.readSettings = renderSettingsForm(this.findElement(".settings"), policy.schema);
    };
    this.select.onchange();
  }

  findElement(selector) {
    return this.root.querySelector(selector);
  }

  /** Streams a reply, and returns its total tokens and seconds, or undefined if it failed. */
  async streamReply(request, signal) {
    const [reasoning, answer, figures, plot] = [".reasoning", ".answer", ".figures", ".plot"].map((selector) => this.findElement(selector));
    for (const element of [reasoning, answer, figures, plot]) element.replaceChildren();
    figures.classList.remove("error");
    const stop_policy = { name: this.select.value, ...this.readSettings(), trace: true };
    const startTime = performance.now();
    const deltaEnds = []; // The token count at the end of each reasoning delta, and its text node.
    let tokens = 0, seconds = 0, earlyStop;
    try {
      for await (const chunk of streamChat({ ...request, stop_policy, return_token_ids: true }, signal)) {
        const { delta = {}, token_ids } = chunk.choices[0] ?? {};
        tokens = chunk.usage?.completion_tokens ?? tokens + (token_ids?.length ?? 0);
        if (delta.reasoning) {
          deltaEnds.push([tokens, reasoning.appendChild(new Text(delta.reasoning))]);
          reasoning.scrollTop = reasoning.scrollHeight;
        }
        if (delta.content) answer.append(delta.content);
        seconds = (performance.now() - startTime) / 1000;
        figures.textContent = `${tokens} tokens, ${seconds.toFixed(1)} s`;
        earlyStop = chunk.early_stop;
      }
    } catch (error) {
      figures.textContent = signal.aborted ? "Cancelled." : error.message;
      figures.classList.add("error");
      return undefined;
    }
    tokens += earlyStop.probe_tokens + earlyStop.discarded_tokens;
    const outcome = `${earlyStop.stopped ? "stopped" : "not stopped"} (${earlyStop.reason})`;
    const counts = [formatCount(earlyStop.probes, "probe"), ...(earlyStop.drafts ? [formatCount(earlyStop.drafts, "draft")] : [])];
    const skipNote = earlyStop.draft_skip_reason ? `Drafts skipped: ${earlyStop.draft_skip_reason}. ` : "";
    figures.textContent = `${tokens} tokens in total, ${seconds.toFixed(1)} s, ${counts.join(", ")}, ${outcome}. ${skipNote}${earlyStop.note ?? ""}`;
    for (const [position, mark] of createMarks(earlyStop)) {
      reasoning.insertBefore(mark, deltaEnds.find(([end]) => end > position)?.[1] ?? null);
    }
    this.plotCurves(earlyStop);
    reasoning.scrollTop = reasoning.scrollHeight;
    return { name: stop_policy.name, tokens, seconds };
  }

  plotCurves(earlyStop) {
    const { trace = [], readings = [], reasoning_tokens } = earlyStop;
    const length = Math.max(reasoning_tokens, trace.at(-1)?.position ?? 0, readings.at(-1)?.position ?? 0);
    for (const [name, field, getValue, minUpperLimit] of CURVES) {
      const entries = (earlyStop[field] ?? []).filter((entry) => getValue(entry) !== undefined);
      if (!entries.length) continue;
      const values = entries.map(getValue);
      const [low, high] = [Math.floor(Math.min(0, ...values)), Math.ceil(Math.max(minUpperLimit, ...values))];
      const toY = (value) => 54 - (48 * (value - low)) / (high - low);
      const points = entries.map((entry) => [22 + (470 * entry.position) / length, toY(getValue(entry))]);
      const chart = createSvgElement("svg", { viewBox: "0 0 500 70", role: "img", "aria-label": `${name} along the reasoning` });
      chart.append(
        ...[low, high].flatMap((value) => [createSvgElement("line", { x1: 22, x2: 496, y1: toY(value), y2: toY(value) }), createSvgElement("text", { x: 2, y: toY(value) + 3 }, value)]),
        createSvgElement("text", { x: 496, y: 67, "text-anchor": "end" }, `${name}, over ${reasoning_tokens} reasoning tokens`),
        createSvgElement("polyline", { points: points.join(" ") }),
        ...points.map(([cx, cy]) => createSvgElement("circle", { cx, cy, r: 3 })),
      );
      this.findElement(".plot").append(chart);
    }
  }
}
