import { getJson } from "./api.js";
import { PolicyPanel } from "./panel.js";

const $ = (selector) => document.querySelector(selector);
let panels = [];
let abortController;

async function loadServerInfo() {
  try {
    const [policies, models] = await Promise.all([getJson("stop_policies"), getJson("models")]);
    const baselineName = policies.data.some(({ name }) => name === "off") ? "off" : policies.data[0].name;
    if (!panels.length) panels = [baselineName, policies.default.name].map((name) => new PolicyPanel(policies.data, name));
    $("main").replaceChildren(...panels.map((panel) => panel.root));
    $("#model").textContent = models.data[0].id;
    $("#status").textContent = "";
    $("#go").disabled = false;
  } catch (error) {
    $("#status").textContent = error.message;
  }
}

function parseResponseFormat(text) {
  if (!text.trim()) return undefined;
  let schema;
  try {
    schema = JSON.parse(text);
  } catch (error) {
    throw new Error(`The JSON schema is not valid JSON: ${error.message}`);
  }
  if (!(schema instanceof Object) || Array.isArray(schema)) throw new Error("The JSON schema must be an object.");
  return { type: "json_schema", json_schema: { name: "answer", schema } };
}

function buildRequest() {
  const readNumber = (selector) => ($(selector).value === "" ? undefined : $(selector).valueAsNumber);
  const messages = [{ role: "user", content: $("#question").value }];
  if ($("#system-prompt").value.trim()) messages.unshift({ role: "system", content: $("#system-prompt").value });
  return { messages, seed: readNumber("#seed"), max_tokens: readNumber("#max-tokens"), response_format: parseResponseFormat($("#schema").value) };
}

async function submitQuestion(event) {
  event.preventDefault();
  if (abortController) return abortController.abort();
  let request;
  try {
    request = buildRequest();
  } catch (error) {
    $("#status").textContent = error.message;
    return;
  }
  abortController = new AbortController();
  $("#go").textContent = "Cancel";
  $("#status").textContent = "";
  const [baseline, comparison] = await Promise.all(panels.map((panel) => panel.streamReply(request, abortController.signal)));
  abortController = undefined;
  $("#go").textContent = "Ask";
  if (baseline && comparison) {
    const formatRatio = (field) => `${Math.round((100 * comparison[field]) / baseline[field])}%`;
    $("#status").textContent = `${comparison.name} took ${formatRatio("tokens")} of the tokens and ${formatRatio("seconds")} of the time of ${baseline.name}.`;
  }
}

$("#key").onchange = loadServerInfo;
$("#request-form").onsubmit = submitQuestion;
loadServerInfo();
