// Asks the daemon. Whatever goes wrong becomes an error of one line.

const PATIENCE_MS = 5000;

export class TokenRefused extends Error {}

export async function ask(route, parameters = {}) {
  const token = sessionStorage.getItem("token");
  // A header holds bytes, one to a character.
  const headers = token ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` } : {};
  let response, body;
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    response = await fetch(`${route}?${new URLSearchParams(parameters)}`, { headers, signal });
    body = await response.text();
  } catch {
    throw new Error("the daemon does not answer");
  }
  const type = response.headers.get("Content-Type") ?? "";
  if (response.ok && type.startsWith("application/json")) return JSON.parse(body);
  if (response.status === 401) throw new TokenRefused("the daemon does not know this token");
  // The daemon's own complaints are one line of plain text.
  if (!response.ok && type.startsWith("text/plain") && /^.{1,200}\n$/.test(body)) throw new Error(body.trim());
  throw new Error(`a proxy answered in the daemon's place (HTTP ${response.status})`);
}
