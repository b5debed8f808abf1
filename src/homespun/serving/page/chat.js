// A chat with two models side by side: at first the run's base and the run. A pretrained model continues the text.

import { get } from "./api.js";
import { composer, thumbnail } from "./composer.js";
import { Conversation } from "./conversation.js";
import { announce, h, render } from "./dom.js";
import { counted } from "./format.js";
import { answerText, emptyState, menu, prose, withCode } from "./parts.js";
import { keepRendered } from "./polling.js";
import { go, parameter } from "./route.js";

const ENDINGS = { length: "cut off at the limit", stopped: "stopped" };
const THINKING = [
  ["", "The template's default"],
  ["on", "On"],
  ["off", "Off"],
];

// These last while other views are open.
const conversations = new Map(); // by the models' names
const options = { system: "", temperature: 0, maxTokens: 512, thinking: "" };
let redraw = () => {};

export function showChat(root, [run], signal) {
  let offered = null;
  redraw = () => {
    if (signal.aborted || !offered) return;
    const page = document.scrollingElement;
    const wasAtTheEnd = page.scrollHeight - page.scrollTop - page.clientHeight < 40;
    render(root, content(offered, run));
    if (wasAtTheEnd) page.scrollTop = page.scrollHeight; // follow the answers, unless the reader has scrolled up
  };
  keepRendered(root, 5, signal, async () => {
    offered = (await get("v1/models", {}, { signal })).data;
    return content(offered, run);
  });
}

function content(offered, run) {
  const find = (name) => offered.find((model) => model.id === name);
  const right = find(parameter("right")) ?? (run ? find(run) : offered[0]);
  if (!right) {
    return run
      ? emptyState("Nothing to chat with yet", "This run can answer once it has saved a checkpoint.")
      : emptyState("No models yet", "Train one, or name one when you start the server:", "homespun serve --run MODEL");
  }
  const left = find(parameter("left") ?? right.base);
  const models = left ? [left, right] : [right];
  const key = JSON.stringify(models.map((model) => model.id));
  if (!conversations.has(key)) conversations.set(key, new Conversation());
  const conversation = conversations.get(key);

  const names = offered.map(({ id }) => [id, id]);
  const clear = () => {
    conversation.stop();
    conversations.delete(key);
    redraw();
  };
  const isChat = models.some((model) => model.chat);
  return [
    h(
      "div",
      { key: "models", class: "toolbar" },
      menu("Model", names, right.id, (name) => go({ right: name })),
      menu("Beside", [["", "No other"], ...names], left?.id ?? "", (name) => go({ left: name })),
      h("button", { type: "button", class: "last", onclick: clear }, "New chat"),
    ),
    optionsForm(isChat),
    h(
      "div",
      { key: "turns", class: "stack turns" },
      conversation.turns.length ? conversation.turns.map(turn) : invitation(models),
    ),
    composer({
      label: isChat ? "Message" : "Text to continue",
      takesImages: models.every((model) => model.chat && model.reads_images),
      isAnswering: conversation.isAnswering,
      send: (text, images) => send(conversation, models, text, images),
      stop: () => conversation.stop(),
      redraw: () => redraw(),
    }),
  ];
}

function invitation(models) {
  if (!models.some((model) => model.chat)) {
    return emptyState("Begin a text", "A pretrained model does not answer messages. It goes on with what you write.");
  }
  const who = models.length > 1 ? "Both models answer, each in a conversation of its own." : "The model answers here.";
  return emptyState("Ask something", who);
}

async function send(conversation, models, text, images) {
  let frame = null;
  const redrawSoon = () => {
    cancelAnimationFrame(frame); // tokens can come faster than the screen is drawn
    frame = requestAnimationFrame(() => redraw());
  };
  const answered = conversation.ask(models, text, images, { ...options }, redrawSoon);
  redraw();
  document.scrollingElement.scrollTop = document.scrollingElement.scrollHeight;
  const answers = await answered;
  announce(answers.map(({ model, text, problem }) => `${model.id}: ${problem ?? text}`).join("\n"));
}

function optionsForm(isChat) {
  const number = (label, name, limits) => {
    const onchange = ({ target }) => {
      if (target.reportValidity()) options[name] = target.valueAsNumber;
      redraw();
    };
    return h(
      "label",
      {},
      label,
      h("input", { type: "number", required: true, ...limits, value: options[name], onchange }),
    );
  };
  const system = h("textarea", {
    rows: 2,
    value: options.system,
    oninput: (event) => (options.system = event.target.value),
  });
  const summary = `temperature ${options.temperature}, up to ${counted(options.maxTokens, "token")}`;
  return h(
    "details",
    { key: "options", class: "options" },
    h("summary", {}, "Options ", h("span", { class: "note" }, summary)),
    h(
      "div",
      { class: "toolbar" },
      number("Temperature", "temperature", { min: 0, max: 2, step: "any" }),
      number("Most tokens", "maxTokens", { min: 1 }),
      isChat && menu("Reasoning", THINKING, options.thinking, (value) => (options.thinking = value)),
    ),
    isChat && h("label", { class: "stacked" }, "System prompt", system),
  );
}

function turn({ text, images, answers }) {
  const cell = (answer) => {
    const facts = [answer.tokens != null && counted(answer.tokens, "token"), ENDINGS[answer.finishReason]];
    const progress = answer.text ? "writing…" : answer.reasoning ? "reasoning…" : "waiting for the model…";
    return h(
      "div",
      { class: "answer", "aria-busy": !answer.isDone && "true" },
      h(
        "h3",
        {},
        h("bdi", {}, answer.model.id),
        h("span", { class: "note" }, answer.isDone ? facts.filter(Boolean).join(", ") : progress),
      ),
      answer.model.chat ? answerText(answer) : prose(h("span", { class: "given" }, text), answer.text),
      answer.problem && h("p", { key: "problem", class: "problem" }, withCode(answer.problem)),
    );
  };
  return h(
    "article",
    { class: "card" },
    h("div", { class: "prompt" }, h("h2", { class: "role" }, "You"), h("div", {}, prose(text), images.map(thumbnail))),
    h("div", { class: "answers" }, answers.map(cell)),
  );
}
