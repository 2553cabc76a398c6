// The official client against a URL. Its own verifier checks every stream, and a fault rejects `runAgent`.
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { createRequire } from "node:module";

const [url, installed] = process.argv.slice(2);
const { HttpAgent } = createRequire(`${installed}/`)("@ag-ui/client");
const connect = () => new HttpAgent({ url, threadId: "t1", headers: { Authorization: "Bearer token" } });
const tools = [{ name: "pick_colour", description: "Ask for a colour.", parameters: { type: "object" } }];
const said = (agent) =>
  agent.messages
    .filter((each) => ["user", "assistant", "tool"].includes(each.role))
    .map((each) => each.content || each.toolCalls[0].function.name);

async function run(agent, options = {}, onEvent = () => {}) {
  const events = [];
  await agent.runAgent({ tools, ...options }, { onEvent: ({ event }) => void (events.push(event), onEvent(event)) });
  return { types: events.map((each) => each.type), outcome: events.at(-1).outcome };
}
function say(agent, content, options, onEvent) {
  agent.addMessage({ id: content, role: "user", content });
  return run(agent, options, onEvent);
}

const agent = connect();
const streamed = await say(agent, "flaky");
assert(streamed.types.includes("TEXT_MESSAGE_CONTENT") && streamed.types.includes("REASONING_MESSAGE_CONTENT"));
assert.deepEqual(said(agent), ["flaky", "Re: flaky"]);

const [toolCallId] = (await say(agent, "pick_colour")).outcome.pendingToolCallIds;
agent.addMessage({ id: "mine", role: "tool", toolCallId, content: "teal" });
await run(agent);
assert.deepEqual(said(agent).slice(2), ["pick_colour", "pick_colour", "teal", "Got teal"]);

const [{ id: interruptId }] = (await say(agent, "pay")).outcome.interrupts;
const paid = await run(agent, { resume: [{ interruptId, status: "resolved", payload: { approved: true } }] });
assert(paid.types.includes("ACTIVITY_SNAPSHOT") && paid.types.includes("TOOL_CALL_RESULT"));
assert.deepEqual(said(agent).slice(6), ["pay", "pay", "paid", "Got paid"]);

const edited = agent.messages.findIndex((each) => each.id === "pick_colour");
agent.setMessages([...agent.messages.slice(0, edited), { id: "pick_colour", role: "user", content: "edited" }]);
await run(agent);
assert.deepEqual(said(agent), ["flaky", "Re: flaky", "edited", "Re: edited"]);

// The tool `wait` goes on until the file that is named last exists.
await say(agent, "wait", {}, (event) => event.type === "ACTIVITY_SNAPSHOT" && agent.abortRun());
const reloaded = connect();
await run(reloaded, {}, (event) => event.type === "TOOL_CALL_END" && writeFileSync(process.argv[4], ""));
assert.deepEqual(said(reloaded).slice(2), ["edited", "Re: edited", "wait", "wait", "waited", "Got waited"]);
await run(agent);
assert.deepEqual(said(agent), said(reloaded));
