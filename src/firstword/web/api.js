"use strict";

/** The server's refusal of a request, or its report that an answer failed. */
class ServerError extends Error {
  constructor(status, problem) {
    super(problem?.message ?? `The server answered with status ${status}.`);
    Object.assign(this, { status, code: problem?.code, param: problem?.param });
  }
}

/** Sends a request with this tab's key. Any error but a ServerError means that no reply came. */
async function api(path, body, signal) {
  const key = sessionStorage.getItem("key");
  // A header is bytes, and the server compares them with the key's UTF-8.
  const bytes = key && String.fromCharCode(...new TextEncoder().encode(key));
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: {
      "Content-Type": "application/json",
      ...(key && { Authorization: `Bearer ${bytes}` }),
    },
    body: body && JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  throw new ServerError(response.status, (await response.json().catch(() => null))?.error);
}

/** Yields the chunks of a stream, and throws if it breaks off or reports an error. */
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done;) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: {")) continue;
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new ServerError(500, chunk.error);
      yield chunk;
    }
  }
  throw new TypeError("The stream ended early.");
}
