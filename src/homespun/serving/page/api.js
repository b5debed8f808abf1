// Requests to the server. They ask for its key when it wants one, and keep the banner about the connection up to date.

import { render } from "./dom.js";

/** The server answered, and said why it would not do what was asked. */
export class Refusal extends Error {}

/** The server did not answer. */
export class Offline extends Error {
  message = "The server is not answering.";
}

const KEY = "homespun-key";
let askingForKey = null; // one dialog serves all the requests that wait for it

/** The JSON of a GET, or null for "204 No Content". An array in `query` repeats its parameter. */
export async function get(path, query = {}, options = {}) {
  const parameters = new URLSearchParams();
  for (const [name, values] of Object.entries(query)) {
    for (const value of [values ?? []].flat()) parameters.append(name, value);
  }
  const response = await request(`${path}?${parameters}`, options);
  const body = response.status === 204 ? null : await overNetwork(response.json());
  options.signal?.throwIfAborted();
  return body;
}

export function post(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  return request(path, { method: "POST", headers, body: JSON.stringify(body), signal });
}

/** POST, and yield the JSON of each server-sent event. */
export async function* events(path, body, signal) {
  const response = await post(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await overNetwork(reader.read());
    if (done) throw new Refusal("The server ended the answer early.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Refusal(event.error.message);
      yield event;
    }
  }
}

/** A request's result, or its Refusal as a value, so that one bad run does not hide the others. */
export function orRefusal(promise) {
  return promise.catch((error) => {
    if (error instanceof Refusal) return error;
    throw error;
  });
}

async function request(url, { timeoutSeconds, ...options }) {
  while (true) {
    const key = sessionStorage.getItem(KEY);
    const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
    const signal = timeoutSeconds ? AbortSignal.timeout(1000 * timeoutSeconds) : options.signal;
    const response = await overNetwork(fetch(url, { ...options, headers, signal, cache: "no-store" }));
    showConnection(true);
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Refusal(body?.error?.message ?? `The server answered with status ${response.status}.`);
    }
    if (key === sessionStorage.getItem(KEY)) await (askingForKey ??= askForKey(key !== null));
  }
}

async function overNetwork(promise) {
  try {
    return await promise;
  } catch (error) {
    if (error.name === "AbortError") throw error;
    showConnection(false);
    throw new Offline();
  }
}

function showConnection(isConnected) {
  const message = "The server is not answering, so this page is out of date. It will catch up when the server is back.";
  render(document.getElementById("connection"), !isConnected && message);
}

async function askForKey(wasWrong) {
  const dialog = document.getElementById("key-dialog");
  const input = document.getElementById("key");
  render(document.getElementById("key-problem"), wasWrong && "The server did not accept that key.");
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (input.validity.valid) sessionStorage.setItem(KEY, input.value.trim());
  input.value = "";
  askingForKey = null;
}
