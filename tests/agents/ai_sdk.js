// Holds a conversation through each of the AI SDK's providers, with their default settings, and prints what it saw.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, baseURL] = process.argv.slice(2);
const settings = { name: "tokenmill", baseURL, apiKey: "unused" };
const openai = createOpenAI(settings);
const providers = {
  responses: openai,
  builtin: openai,
  chat: openai.chat,
  anthropic: createAnthropic(settings),
  compatible: createOpenAICompatible(settings),
};

const inputs = [];
const answering = (output) => async (input) => {
  inputs.push(input);
  return output;
};
const functions = {
  weather: tool({ inputSchema: z.object({ city: z.string() }), execute: answering("clouds") }),
};
const builtin = {
  shell: openai.tools.shell({
    execute: answering({ output: [{ stdout: "listed", stderr: "", outcome: { type: "exit", exitCode: 0 } }] }),
  }),
  apply_patch: openai.tools.applyPatch({ execute: answering({ status: "completed", output: "patched" }) }),
  sql: openai.tools.customTool({ execute: answering("clouds") }),
};

const seen = [];
for (const generate of [generateText, streamText]) {
  const common = {
    model: providers[provider]("local"),
    tools: provider === "builtin" ? builtin : functions,
    stopWhen: stepCountIs(5),
    onError: ({ error }) => console.log(error),
  };
  const question = { role: "user", content: "Is it sunny?" };
  const first = await generate({ ...common, messages: [question] });
  const messages = [question, ...(await first.responseMessages), { role: "user", content: "Thanks" }];
  const second = await generate({ ...common, messages });
  seen.push({ inputs: inputs.splice(0), texts: [await first.text, await second.text] });
}
console.log(JSON.stringify(seen));
