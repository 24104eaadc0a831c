// Asks the local model at the given address, whole and streamed, and prints what the SDK made of it.
import OpenAI from "openai";

const { chat, models } = new OpenAI({ baseURL: process.argv[2], apiKey: "key", maxRetries: 0 });
const model = (await models.list()).data[0].id;
const request = { model, messages: [{ role: "user", content: "Hello" }] };
const tools = [{ type: "function", function: { name: "weather", parameters: { type: "object" } } }];

const whole = await chat.completions.create(request);
const stream = chat.completions.stream({ ...request, tools, stream_options: { include_usage: true } });
const { choices, usage } = await stream.finalChatCompletion();
const call = choices[0].message.tool_calls[0];
const messages = [...request.messages, choices[0].message, { role: "tool", tool_call_id: call.id, content: "Rain" }];
const next = await chat.completions.create({ model, messages });
const refused = await chat.completions.create({ ...request, n: 2 }).catch((error) => error.param);

const texts = [whole, next].map((one) => one.choices[0].message.content);
console.log(JSON.stringify([...texts, call.function.name, usage.prompt_tokens_details.cached_tokens, refused]));
