// The overview's last two cards: what the doctor found, and what each device did.

import { Refusal } from "./api.js";
import { h } from "./dom.js";
import { capitalized, duration, percent, speed, whole } from "./format.js";
import { bar, card, runName, table, withCode } from "./parts.js";

const SMALLEST_SHARE = 0.005; // as in `homespun doctor`

/** `answers` has [name, findings] for each run. */
export function doctorCard(answers) {
  const ofRun = ([name, answer]) =>
    h(
      "div",
      { key: name, class: "stack tight" },
      answers.length > 1 && h("h3", {}, runName(name)),
      answer instanceof Refusal ? h("p", { class: "note" }, withCode(answer.message)) : examination(answer),
    );
  return card("Doctor", answers.map(ofRun));
}

function examination({ findings, seconds, first_step }) {
  const total = Object.values(seconds).reduce((sum, value) => sum + value, 0);
  const phases = Object.entries(seconds)
    .filter(([, value]) => value > SMALLEST_SHARE * total)
    .sort(([, a], [, b]) => b - a)
    .map(([phase, value]) => `${phase.replaceAll("_", " ")} ${Math.round((100 * value) / total)}%`);
  const since = first_step > 2 ? ` from step ${whole(first_step)} on` : ""; // a run's first step is never timed
  return [
    findings.length ? findings.map(finding) : h("p", { class: "all-clear" }, "Nothing to report."),
    phases.length > 0 && h("p", { class: "note" }, `Where the time went${since}: ${phases.join(", ")}.`),
  ];
}

function finding({ cause, evidence, fix, basis, seconds_lost, step }) {
  const facts = [step != null && `step ${whole(step)}`, seconds_lost >= 1 && `${duration(seconds_lost)} lost`, basis];
  return h(
    "div",
    { key: cause, class: "finding" },
    h(
      "p",
      {},
      h("strong", {}, capitalized(cause.replaceAll("-", " "))),
      h("span", { class: "note" }, facts.filter(Boolean).join(" · ")),
    ),
    h("p", {}, withCode(evidence)),
    h("p", {}, h("strong", {}, "Fix: "), withCode(fix)),
  );
}

export function devicesCard(details, areSeveral) {
  const ofRun = ({ run, stretches }) => {
    const earlier = stretches.slice(0, -1).reverse();
    return h(
      "div",
      { key: run.name, class: "stack tight" },
      areSeveral && h("h3", {}, runName(run.name)),
      shares(stretches.at(-1), earlier.length > 0),
      earlier.length > 0 &&
        h("details", {}, h("summary", {}, "Earlier devices"), ...earlier.map((stretch) => shares(stretch, true))),
    );
  };
  const started = details.filter((detail) => detail.stretches.length);
  return started.length > 0 && card("Devices", started.map(ofRun));
}

function shares({ first_step, last_step, devices }, withSteps) {
  const isCluster = devices.length > 1;
  const heading = withSteps ? `Steps ${whole(first_step)} to ${whole(last_step)}` : "Device";
  const row = ({ name, share, tokens_per_second, busy }) => [
    name,
    h("span", { class: "share" }, bar(share, "Share of the tokens"), percent(share)),
    speed(tokens_per_second),
    ...(isCluster ? [percent(busy)] : []),
  ];
  const label = `Devices from step ${whole(first_step)}`;
  return table(label, [heading, "Share", "Speed", ...(isCluster ? ["Busy"] : [])], devices.map(row), "devices");
}
