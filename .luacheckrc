std = "lua51"
files["src"] = { read_globals = { "redis", "struct", "KEYS", "ARGV" } }
files["benches"] = { globals = { "wrk", "init", "request", "done" } }
