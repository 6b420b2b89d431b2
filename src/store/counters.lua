-- Every operation on the shared counters. Times are microseconds on the store's clock, and every
-- number stays below 2^53, so Lua's doubles hold it exactly.
--
-- ARGV[i] is the operation on KEYS[i]: see `Entry::pack`. A counter's value is the format, 1, and four doubles:
--   fixed     opened       spent     leased  period
--   calendar  ends         spent     leased  length of the window
--   smooth    paid off at  fraction  count   period     (the fraction is of a microsecond, over count)
-- A concurrent limit's value is a sorted set of the places held, scored by when each lapses.
local CHARGE, SHADOW, OVERDRAW, REFUND, LEASE, RESET, RENEW = 1, 2, 3, 4, 5, 6, 7
local FIXED, SMOOTH, CALENDAR, CONCURRENT = 1, 2, 3, 4
local FORMAT, MOST_SPENT = '<Bdddd', 1099511627775

local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]

local function save(c, ends, a, b, x, y)
  local value = struct.pack(FORMAT, 1, a, b, x, y)
  redis.call('SET', c.key, value, 'PX', string.format('%d', math.max(1, math.ceil((ends - now) / 1000))))
end

local function load(c)
  local value = redis.call('GET', c.key)
  if not value then return end
  local format, a, b, x, y = struct.unpack(FORMAT, value)
  if format ~= 1 then error('a newer tidegate wrote ' .. c.key) end
  return a, b, x, y
end

local function open_window(c, step, fraction, boundary, seed_spent, seed_ends_in)
  local time, spent, leased, period = load(c)
  local ends = time and (c.kind == FIXED and time + c.period or time)
  if not time and seed_ends_in > 0 then
    ends, spent, leased, period, c.changed = now + seed_ends_in, seed_spent, 0, c.period, true
  end
  local fresh_end = now + c.period
  if c.kind == CALENDAR then
    -- The node offers the boundaries around its own time, and the store's clock picks.
    fresh_end = step > now and step or fraction > now and fraction or boundary > now and boundary or fresh_end
  end
  if not ends or ends <= now or (time and spent == 0) then
    ends, spent, leased = fresh_end, 0, 0
  elseif period ~= c.period then
    c.changed = true
    if c.kind == CALENDAR then ends = fresh_end end
  end
  c.ends, c.spent, c.leased = ends, spent, leased
  c.receipt = c.kind == FIXED and ends - c.period or ends
  c.fits = spent + c.units <= c.count
end

local function open_smooth(c, step, fraction, room, room_fraction, seed_ends_in)
  local paid, part, count, period = load(c)
  if not paid then
    paid, part, c.changed = now + seed_ends_in, 0, seed_ends_in > 0
  elseif paid < now then
    paid, part = now, 0
  elseif count ~= c.count or period ~= c.period then
    local owed = ((paid - now) * count + part) / period
    paid, part, c.changed = now + math.floor(owed * c.period / c.count), 0, true
  end
  c.ends, c.part, c.step, c.fraction = paid, part, step, fraction
  c.fits = paid - now < room or (paid - now == room and part <= room_fraction)
end

local function spend(c, sign)
  c.changed = true
  if c.kind ~= SMOOTH then
    c.spent = math.max(0, math.min(MOST_SPENT, c.spent + sign * c.units))
    return
  end
  local part = c.part + sign * c.fraction
  local carry = math.floor(part / c.count)
  c.ends, c.part = c.ends + sign * c.step + carry, part - carry * c.count
  if c.ends < now then c.ends, c.part = now, 0 end
end

local counters, all_fit = {}, true
for i, key in ipairs(KEYS) do
  local op, kind, count, period, units, a, b, x, y, seed_spent, seed_ends_in, receipt, rest =
    struct.unpack('<BBdddddddddd', ARGV[i])
  local c = { key = key, op = op, kind = kind, count = count, period = period, units = units, claim = receipt }
  if kind == CONCURRENT then
    redis.call('ZREMRANGEBYSCORE', key, '-inf', string.format('%d', now))
    c.place, c.spent = ARGV[i]:sub(rest), redis.call('ZCARD', key)
    c.fits = c.spent < count
  elseif kind == SMOOTH then
    open_smooth(c, a, b, x, y, seed_ends_in)
  else
    open_window(c, a, b, x, seed_spent, seed_ends_in)
    c.used, c.wanted = y, ARGV[i]:sub(rest)
  end
  c.fits = c.fits or units == 0
  all_fit = all_fit and (c.fits or op ~= CHARGE)
  counters[i] = c
end

local answers = {}
for i, c in ipairs(counters) do
  local op, taken = c.op, 0
  local takes = c.units > 0 and (op == OVERDRAW or (op <= SHADOW and all_fit and c.fits))
  if takes then taken = c.units end
  if c.kind == CONCURRENT then
    local lapses = string.format('%d', now + c.period)
    if takes then
      c.spent = c.spent + redis.call('ZADD', c.key, lapses, c.place)
    elseif op == RENEW then
      redis.call('ZADD', c.key, 'XX', lapses, c.place)
    elseif op == REFUND then
      redis.call('ZREM', c.key, c.place)
    end
    if takes or op == RENEW then redis.call('PEXPIRE', c.key, c.period / 1000) end
  elseif op == RESET then
    -- An empty counter stays for a window, so that no node fills the gap from its mirror.
    save(c, now + c.period, 0, 0, c.count, c.period)
  else
    if takes then
      spend(c, 1)
    elseif op == REFUND and c.kind == SMOOTH then
      if c.claim - now < c.step then c.step, c.fraction = math.max(0, c.claim - now), 0 end
      spend(c, -1)
    elseif op >= REFUND and c.spent > 0 and c.claim == c.receipt then
      spend(c, -1)
      if op == LEASE then
        -- `units` come back unused. Half of what is free is the most for one node, so each gets some.
        c.leased = math.max(0, c.leased - c.used - c.units)
        local free = math.floor((math.floor(c.count / 100) - c.leased) / 2)
        taken = math.max(0, math.min(tonumber(c.wanted), free, c.count - c.spent))
        c.spent, c.leased = c.spent + taken, c.leased + taken
      end
    end
    if c.changed and c.kind == SMOOTH then
      save(c, c.ends + 1, c.ends, c.part, c.count, c.period)
    elseif c.changed then
      save(c, c.ends, c.receipt, c.spent, c.leased, c.period)
    end
  end
  answers[i] = struct.pack('<dddddd', c.fits and 1 or 0, taken, c.spent or 0, (c.ends or now) - now, c.part or 0,
    c.receipt or c.ends or 0)
end
return table.concat(answers)
