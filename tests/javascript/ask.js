// Asks the server at the given address in each protocol, whole and streamed, and prints the answers.
import Anthropic from "@anthropic-ai/sdk";
import OpenAI from "openai";

const options = { baseURL: process.argv[2], apiKey: "key", maxRetries: 0 };
const openai = new OpenAI(options);
const anthropic = new Anthropic(options);
const request = { model: "m", max_tokens: 9, messages: [{ role: "user", content: "Hello" }] };

const answers = [
  (await openai.chat.completions.create(request)).choices[0].message.content,
  await openai.chat.completions.stream(request).finalContent(),
  (await openai.responses.create({ model: "m", input: "Hello" })).output_text,
  (await anthropic.messages.create(request)).content[0].text,
  await anthropic.messages.stream(request).finalText(),
];
console.log(JSON.stringify(answers));
