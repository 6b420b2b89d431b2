// Calls of the operator's API, and the types of its responses. Times are RFC 3339, and spans are seconds.

/**
 * @typedef {object} Status
 * @property {string} version
 * @property {number} uptime
 * @property {boolean} ready
 * @property {number} connections
 * @property {boolean | null} store_up Null where there is no store.
 * @property {Fleet} fleet
 * @property {NodeState[]} nodes The node that was asked comes first.
 * @property {{ name: string, servers: Server[] }[]} upstreams
 * @property {Traffic} totals
 * @property {Route[]} routes
 * @property {number} routes_matching
 * @property {Limit[]} limits
 * @property {Model[]} models
 * @property {(Counts & { crawler: string, standing: string })[]} crawlers
 * @property {Caller[]} busiest
 * @property {Caller[]} most_refused
 * @property {Caller[]} shadow_refused
 * @property {boolean} partial
 * @property {Block[]} blocks
 * @property {Ban[]} bans
 * @property {number} bans_in_force
 */

/**
 * @typedef {{ nodes: number, silent: { name: string, reason: string }[], error: string | null } | null} Fleet
 * @typedef {{ name: string, version: string, uptime: number, ready: boolean, connections: number,
 *   reload: { time: string | null, error: string | null, needs_restart: string[] },
 *   sources: { name: string, confirmed: string | null, error: string | null }[] }} NodeState
 * @typedef {{ address: string, healthy: boolean | null, recent_errors: number,
 *   last_error: { time: string, cause: string } | null }} Server
 * @typedef {{ allowed: number, refused: number }} Counts
 * @typedef {{ allowed: number[], refused: number[] }} Traffic
 * @typedef {Traffic & { name: string, limits: string[] }} Route
 * @typedef {Counts & { name: string, rate: string, anonymous: string | null, plans: Record<string, string>,
 *   per: string[], algorithm: string, shadow: boolean, shared: boolean, keeps_usage: boolean }} Limit
 * @typedef {{ model: string, route: string, calls: number, estimated: number, input_tokens: number,
 *   cached_tokens: number, output_tokens: number }} Model
 * @typedef {{ limit: string, caller: string[], as?: string }} Counter
 * @typedef {Counter & Counts & { anonymous: boolean, last_refused: string | null }} Caller
 * @typedef {{ address: string, until: string, node?: string }} Block
 * @typedef {Counter & { id: string, until: string, shadow: boolean }} Ban
 * @typedef {Counts & { minute: string }} Minute
 * @typedef {Counts & { last_refused: string | null, partial: boolean, minutes: Minute[] }} Activity
 * @typedef {{ address: string, block: string | null, blocked_until: string | null, denied: boolean }} Address
 * @typedef {{ scope: string, complete: boolean }} Change
 */

/**
 * One counter. If its caller is unlimited, or its plan is not known, `spent` is its only figure.
 * It has none if its limit counts nobody, or if a search knows only the start of its value.
 * @typedef {object} Usage
 * @property {string} name
 * @property {string[]} caller
 * @property {string} as
 * @property {string} rate
 * @property {boolean} shadow
 * @property {string | null} plan
 * @property {Address[]} addresses
 * @property {boolean} [anonymous]
 * @property {boolean} unconfirmed
 * @property {boolean} counted_apart
 * @property {string} node
 * @property {{ credential: string, rate: string }[]} other_rates
 * @property {number} [spent]
 * @property {number | null} [remaining]
 * @property {number | null} [limit]
 * @property {number | null} [reset]
 * @property {string | null} [more_at]
 * @property {string | null} [banned_until]
 * @property {string} [ban_id]
 * @property {string | null} [credential]
 * @property {Activity} [activity]
 * @property {Fleet} [fleet]
 */

/**
 * A request that was refused, or that failed.
 * @typedef {object} Outcome
 * @property {"refused" | "failed"} verdict
 * @property {string} time
 * @property {string} method
 * @property {string} path
 * @property {string} route
 * @property {string} address
 * @property {string} reason
 * @property {string} node
 * @property {string | null} identity
 * @property {string} [limit]
 * @property {string[] | null} [caller]
 * @property {string} [as]
 * @property {string | null} [anonymous]
 * @property {number | null} [retry_after]
 * @property {string | null} [lifts_at]
 * @property {number} [status]
 * @property {string | null} [upstream]
 * @property {string | null} [server]
 */

/**
 * @typedef {{ period: string, until: string, total: number, caller_count: number,
 *   callers: { caller: Record<string, string>, used: number }[] }} Spending
 * @typedef {{ status: Status, inspect: Usage, reset: Usage, why: Outcome, usage: Spending,
 *   find: { counters: Usage[], cut: boolean, fleet: Fleet }, block: Change & Block, unblock: Change, unban: Change }} Responses
 */

/** A fleet with a silent node takes a few seconds to respond. A frozen tidegate never does. */
const TIMEOUT_MS = 8000;

/** The API has responded with an error. */
export class ApiError extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * @template {keyof Responses} Path
 * @param {"GET" | "POST"} method
 * @param {Path} path
 * @param {string[][] | Record<string, string>} query
 * @returns {Promise<Responses[Path]>}
 */
export async function api(method, path, query) {
  // A header cannot carry other characters, and no token has them.
  if (!/^[!-~]+$/.test(sessionStorage.token)) throw new ApiError(401, "That is not the token.");
  const headers = { authorization: `Bearer ${sessionStorage.token}` };
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, { method, headers, signal });
  const body = await response.json();
  if (!response.ok) throw new ApiError(response.status, body.error);
  return body;
}
