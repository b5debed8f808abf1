// One conversation with one or two models, over the server's OpenAI API. Each model sees only its own earlier answers.

import { events } from "./api.js";

export class Conversation {
  turns = []; // each is { text, images, answers }, with an answer for each model
  #controller = null;

  get isAnswering() {
    return this.#controller !== null;
  }

  /** Resolves to the finished answers. `images` are data: URLs. `changed` is called as the answers grow. */
  async ask(models, text, images, options, changed) {
    const answers = models.map((model) => ({ model, text: "", reasoning: "", isDone: false }));
    this.turns.push({ text, images, answers });
    this.#controller = new AbortController();
    await Promise.all(answers.map((answer, side) => this.#stream(answer, side, options, changed)));
    this.#controller = null;
    changed();
    return answers;
  }

  stop() {
    this.#controller?.abort();
  }

  async #stream(answer, side, options, changed) {
    const [path, request] = answer.model.chat
      ? ["v1/chat/completions", this.#chatRequest(side, options)]
      : ["v1/completions", { prompt: this.turns.at(-1).text }];
    const body = {
      ...request,
      model: answer.model.id,
      temperature: options.temperature,
      max_tokens: options.maxTokens,
      stream: true,
      stream_options: { include_usage: true },
    };
    try {
      for await (const { choices, usage } of events(path, body, this.#controller.signal)) {
        const [choice] = choices;
        answer.text += choice?.delta?.content ?? choice?.text ?? "";
        answer.reasoning += choice?.delta?.reasoning_content ?? "";
        answer.finishReason ??= choice?.finish_reason;
        answer.tokens ??= usage?.completion_tokens;
        changed();
      }
    } catch (error) {
      if (this.#controller.signal.aborted) answer.finishReason ??= "stopped";
      else answer.problem = error.message;
    }
    answer.isDone = true;
    changed();
  }

  #chatRequest(side, { system, thinking }) {
    const messages = system ? [{ role: "system", content: system }] : [];
    for (const turn of this.turns.slice(0, -1)) {
      const { text } = turn.answers[side];
      // A message that got no answer is left out, because many templates insist that the roles alternate.
      if (text) messages.push(userMessage(turn), { role: "assistant", content: text });
    }
    messages.push(userMessage(this.turns.at(-1)));
    return { messages, ...(thinking && { chat_template_kwargs: { enable_thinking: thinking === "on" } }) };
  }
}

function userMessage({ text, images }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}
