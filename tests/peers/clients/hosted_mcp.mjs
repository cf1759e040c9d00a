// The Agents SDK's hosted MCP tool. It approves Friday's booking, and prints what it is told.
import { hostedMcpTool } from "@openai/agents-core";
import { RealtimeAgent, RealtimeSession } from "@openai/agents-realtime";

const clinic = hostedMcpTool({
  serverLabel: "clinic",
  serverUrl: process.env.MCP_URL,
  authorization: "token-0123456789",
  allowedTools: ["hours", "book"],
  requireApproval: { never: { toolNames: ["hours"] }, always: { toolNames: ["book"] } },
});
const session = new RealtimeSession(new RealtimeAgent({ name: "Clinic", tools: [clinic] }), {
  transport: "websocket",
  tracingDisabled: true,
});
const questions = ['hours {"day": "Monday"}', 'book {"day": "Sunday"}', 'book {"day": "Friday"}'];

session.on("error", ({ error }) => console.error("error:", error));
session.on("mcp_tools_changed", (tools) => {
  console.error(`tools: ${tools.map((tool) => tool.name)}`);
  if (tools.length) session.sendMessage(questions.shift());
});
session.on("tool_approval_requested", (_context, _agent, { approvalItem }) =>
  approvalItem.rawItem.arguments.includes("Friday")
    ? session.approve(approvalItem)
    : session.reject(approvalItem, { message: "Closed." }),
);
session.on("agent_end", (_context, _agent, text) => {
  if (!text) return;
  console.error(`agent: ${text}`);
  if (questions.length) session.sendMessage(questions.shift());
});

await session.connect({ url: `ws://${process.argv[2]}/v1/realtime`, apiKey: process.env.ANTIPHON_API_KEY });
for await (const _ of process.stdin);
session.close();
