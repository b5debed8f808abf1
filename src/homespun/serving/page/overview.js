// The first view: figures, charts, the doctor's findings and the devices' shares, of one run or several.

import { Refusal, get, orRefusal } from "./api.js";
import { showCharts } from "./charts.js";
import { h, render } from "./dom.js";
import { count, counted, decimal, duration, percent, size, speed, whole } from "./format.js";
import { devicesCard, doctorCard } from "./health.js";
import { bar, figure, notice, runName, stateBadge, table } from "./parts.js";
import { keepRendered } from "./polling.js";
import { stopButton } from "./run-header.js";

let findings = null; // how many the doctor has for the runs on the screen, once it has looked

export function showOverview(root, names, signal) {
  if (!root.firstChild) {
    findings = null;
    const part = () => h("div", { class: "stack", tabindex: -1 });
    render(root, part(), part(), h("div", { class: "columns" }, part(), part()));
  }
  const [figures, charts, health] = root.children;
  const [doctor, devices] = health.children;

  /** [name, answer] for each run. */
  const askEach = (path) =>
    Promise.all(names.map(async (run) => [run, await orRefusal(get(path, { run }, { signal }))]));

  let answers = [];
  const summary = () => {
    const refused = answers.filter(([, answer]) => answer instanceof Refusal);
    const details = accepted(answers);
    const toFindings = h("button", { type: "button", onclick: () => doctor.focus() }, counted(findings, "finding"));
    const verdict = findings === null ? "–" : findings ? toFindings : "All clear";
    return [
      refused.map(([name, refusal]) => notice(runName(name), " ", refusal.message)),
      details.length > 0 && (names.length > 1 ? figuresOfSeveral(details) : figuresOfOne(details[0], verdict)),
    ];
  };

  keepRendered(figures, 2, signal, async () => {
    answers = await askEach("api/run");
    render(devices, devicesCard(accepted(answers), names.length > 1));
    return summary();
  });
  showCharts(charts, names, signal);
  keepRendered(doctor, 10, signal, async () => {
    const examined = await askEach("api/findings");
    if (!accepted(examined).length) return null;
    findings = accepted(examined).flatMap((answer) => answer.findings).length;
    if (answers.length) render(figures, summary());
    return doctorCard(examined);
  });
}

function accepted(answers) {
  return answers.map(([, answer]) => answer).filter((answer) => !(answer instanceof Refusal));
}

function figuresOfOne(detail, verdict) {
  const { run } = detail;
  const isLive = run.state === "running";
  const saved = detail.saved_step == null ? "not saved yet" : `saved at ${whole(detail.saved_step)}`;
  const place = [run.steps && `of ${whole(run.steps)}`, saved];
  const plan = detail.planned_bytes && `of ${size(detail.planned_bytes)} planned`;
  const trained = `${duration(detail.seconds)} so far`;
  const validation = detail.validation
    .slice(0, run.objective === "sft" ? 1 : 2)
    .map(({ label, text, before }) => figure(`Validation ${label}`, text, before && `from ${before}`));
  return h(
    "section",
    { class: "card", "aria-label": "Figures" },
    h(
      "dl",
      { class: "figures" },
      figure("Step", whole(run.step), run.state !== "finished" && place.filter(Boolean).join(", ")),
      isLive ? figure("Time left", duration(run.seconds_left), trained) : figure("Time", duration(detail.seconds)),
      run.objective !== "grpo" && figure("Loss", decimal(run.loss), "latest step"),
      validation,
      figure("Tokens/s", count(run.tokens_per_second), `${count(detail.tokens)} in all`),
      figure("Memory", size(detail.memory_bytes), plan),
      figure("Doctor", run.step ? verdict : "–"),
    ),
    run.state !== "finished" && run.progress != null && bar(run.progress, `${percent(run.progress)} done`),
  );
}

function figuresOfSeveral(details) {
  const headings = ["Run", "Validation", "Step", "Time", "Speed", "Memory", "State"];
  const row = ({ run, seconds, validation: [leading], memory_bytes }) => [
    runName(run.name),
    leading ? `${leading.label} ${leading.text}` : "–",
    [whole(run.step), run.steps > 0 && h("span", { class: "note" }, ` of ${whole(run.steps)}`)],
    [
      duration(seconds),
      run.seconds_left != null && h("span", { class: "note" }, `, ${duration(run.seconds_left)} left`),
    ],
    speed(run.tokens_per_second),
    size(memory_bytes),
    [stateBadge(run), stopButton(run)],
  ];
  return h("section", { class: "card flush" }, table("Figures", headings, details.map(row), "unwrapped"));
}
