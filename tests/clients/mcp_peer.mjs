// The official TypeScript SDK, as a server (`serve PORT`) or a client (`call URL`).
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import express from "express";
import { z } from "zod";

const [role, where] = process.argv.slice(2);

if (role === "serve") {
  const app = express();
  app.post("/mcp", express.json({ limit: "4mb" }), async (request, response) => {
    const server = new McpServer({ name: "peer", version: "1" });
    const measure = ({ text }) => ({ content: [{ type: "text", text: String(text.length) }] });
    server.registerTool("measure", { inputSchema: { text: z.string() } }, measure);
    const transport = new StreamableHTTPServerTransport({ sessionIdGenerator: undefined });
    await server.connect(transport);
    await transport.handleRequest(request, response, request.body);
  });
  app.all("/mcp", (_, response) => response.sendStatus(405));
  app.listen(Number(where), "127.0.0.1");
} else {
  const client = new Client({ name: "peer", version: "1" });
  await client.connect(new StreamableHTTPClientTransport(new URL(where)));
  for (const size of [5, 200_000, 5]) {
    const result = await client.callTool({ name: "measure", arguments: { text: "x".repeat(size) } });
    console.log(result.isError ? "error" : "ok", result.content[0].text);
  }
  console.log("tools", ...(await client.listTools()).tools.map((tool) => tool.name));
  await client.close();
}
