// Sends requests to the origin server.

async function sendRequest(path, options = {}) {
  const apiKey = document.querySelector("#key").value;
  const headers = { "Content-Type": "application/json", ...(apiKey && { Authorization: `Bearer ${apiKey}` }) };
  const response = await fetch(`v1/${path}`, { ...options, headers });
  if (response.status === 401) throw new Error("Enter this server's API key.");
  if (!response.ok) throw new Error((await response.json()).error?.message ?? response.statusText);
  return response;
}

export const getJson = async (path) => (await sendRequest(path)).json();

export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await sendRequest("chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let partialLine = "", readResult; !(readResult = await reader.read()).done; ) {
    const lines = (partialLine + readResult.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((candidate) => candidate.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
