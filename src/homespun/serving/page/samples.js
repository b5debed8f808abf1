// What the runs answered to their sample prompts at a validation, side by side.

import { Refusal, get, orRefusal } from "./api.js";
import { h } from "./dom.js";
import { whole } from "./format.js";
import { emptyState, menu, notice, prose, runName } from "./parts.js";
import { keepRendered } from "./polling.js";
import { go, numberParameter } from "./route.js";

export function showSamples(root, names, signal) {
  const step = numberParameter("step");
  // Runs validate at different steps, so each gives its latest samples up to `step`.
  const ask = async (run) => [run, await orRefusal(get("api/samples", { run, step }, { signal }))];
  keepRendered(root, 3, signal, async () => content(await Promise.all(names.map(ask)), step));
}

function content(answers, step) {
  const refusals = answers
    .filter(([, answer]) => answer instanceof Refusal)
    .map(([name, refusal]) => notice(runName(name), " ", refusal.message));
  const runs = answers.filter(([, answer]) => answer.samples?.length);
  if (!runs.length) {
    const explanation =
      "A run answers its sample prompts at each validation. Give it some when you start or resume it:";
    return refusals.length
      ? refusals
      : emptyState("No samples yet", explanation, '--sample-prompts "Once upon a time"');
  }

  const steps = [...new Set(runs.flatMap(([, answer]) => [...answer.steps, step ?? answer.step]))].sort(
    (a, b) => b - a,
  );
  const options = [["", "Latest"], ...steps.map((step) => [String(step), `Step ${whole(step)}`])];
  const stepMenu = menu("Validation", options, String(step ?? ""), (value) => go({ step: value || null }));
  const samples = runs.flatMap(([name, { step, samples }]) => samples.map((sample) => ({ name, step, ...sample })));
  const cell = ({ name, step, answer }) =>
    h(
      "div",
      { key: name, class: "answer" },
      h("h3", {}, runName(name), h("span", { class: "note" }, `step ${whole(step)}`)),
      answer ? prose(answer) : h("p", { class: "note" }, "An empty answer."),
    );
  const ofPrompt = ([prompt, own]) =>
    h(
      "article",
      { key: prompt, class: "card" },
      h("div", { class: "prompt" }, h("h2", { class: "role" }, "Prompt"), prose(prompt)),
      h("div", { class: "answers" }, own.map(cell)),
    );
  const byPrompt = [...Map.groupBy(samples, (sample) => sample.prompt)];
  return [refusals, h("div", { key: "tools", class: "toolbar" }, stepMenu), byPrompt.map(ofPrompt)];
}
