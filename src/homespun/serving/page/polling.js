// Asking the server again and again, but one request at a time, and not while the tab is hidden.

import { Offline, Refusal, orRefusal } from "./api.js";
import { render } from "./dom.js";
import { notice } from "./parts.js";

const RETRY_SECONDS = 2;

/** Run `task` again and again, until `signal` aborts. It returns the seconds to wait, or Infinity if it is done. */
export async function poll(signal, task) {
  while (!signal?.aborted) {
    let pause = RETRY_SECONDS;
    try {
      pause = await task();
    } catch (error) {
      if (signal?.aborted) return;
      if (!(error instanceof Offline)) console.error(error);
    }
    if (pause === Infinity) return;
    await new Promise((resolve) => setTimeout(resolve, 1000 * pause));
    while (document.hidden) {
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    }
  }
}

/** Keep `root` filled with what `describe` resolves to, or with the reason why the server refused. */
export function keepRendered(root, seconds, signal, describe) {
  root.ariaBusy = "true";
  return poll(signal, async () => {
    const content = await orRefusal(describe());
    signal.throwIfAborted();
    render(root, content instanceof Refusal ? notice(content.message) : content);
    root.ariaBusy = null;
    return seconds;
  });
}
