// A real OAuth server on the port given. A token for the resource urn:jwt is a JWT; others are opaque.
import Provider from "oidc-provider";

const port = Number(process.argv[2]);
const client = (name, secret) => ({
  client_id: name, client_secret: secret, grant_types: ["client_credentials"], redirect_uris: [], response_types: [],
});
const describe = (_, resource) => ({ scope: "", audience: "api", accessTokenFormat: resource === "urn:jwt" ? "jwt" : "opaque" });

new Provider(`http://127.0.0.1:${port}`, {
  clients: [client("app", "app-secret"), client("gate", "a secret: 100% + more")],
  features: {
    clientCredentials: { enabled: true },
    introspection: { enabled: true, allowedPolicy: () => true },
    revocation: { enabled: true },
    resourceIndicators: { enabled: true, getResourceServerInfo: describe },
  },
}).listen(port, "127.0.0.1");
