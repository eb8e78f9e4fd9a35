import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateObject, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const model = createOpenAICompatible({ name: "reins", baseURL: `${process.argv[2]}/v1`, apiKey: "none" })("local");
const place = z.object({ city: z.string() });
const weather = tool({ inputSchema: place, execute: async ({ city }) => `4 degrees in ${city}` });
const prompt = "What is the weather in Oslo?";
console.log(await streamText({ model, prompt, tools: { weather }, stopWhen: stepCountIs(3) }).text);
console.log((await generateObject({ model, prompt: "Name Norway's capital.", schema: place })).object.city);
