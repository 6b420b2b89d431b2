-- Every operation on the shared counters. Times are microseconds on the store's clock, and every
-- number stays below 2^53, so Lua's doubles hold it exactly.
--
-- ARGV[2] is a double: the time after which the call must do nothing, or 0. The response
-- starts with the time, and then has six doubles for each operation: see `Entry::unpack`.
-- ARGV[1] holds an operation on each of KEYS: see `Entry::pack`. They come in groups, one for each
-- request, and a group's charges are all or nothing. A counter's value is the format, 1, and four doubles:
--   fixed     opened       spent     leased  period
--   calendar  ends         spent     leased  length of the window
--   smooth    paid off at  fraction  count   period     (the fraction is of a microsecond, over count)
-- A fifth double, the time of writing, may follow. It shows a clock that has since stepped back.
-- A concurrent limit's value is a sorted set of the slots held, scored by when each expires.
local CHARGE, SHADOW, OVERDRAW, REFUND, LEASE, RESET, RENEW = 1, 2, 3, 4, 5, 6, 7
local FIXED, SMOOTH, CALENDAR, CONCURRENT = 1, 2, 3, 4
local FORMAT, FORMAT_BYTES, MAX_SPENT = '<Bdddd', 33, 1099511627775

local call, pack, unpack = redis.call, struct.pack, struct.unpack
local clock = call('TIME')
local now = clock[1] * 1000000 + clock[2]
local deadline = unpack('<d', ARGV[2])
if deadline > 0 and now > deadline then return pack('<d', now) end

-- Writes a counter that expires at `ends`. `a`, `b`, `x` and `y` are the four doubles listed above.
local function save(counter, ends, a, b, x, y)
  local value = pack('<Bddddd', 1, a, b, x, y, now)
  if ends == counter.expires then
    call('SET', counter.key, value, 'KEEPTTL')
  else
    call('SET', counter.key, value, 'PX', string.format('%d', math.max(1, math.ceil((ends - now) / 1000))))
  end
end

-- Returns the four doubles of a counter, or nothing if it is missing or in a newer format.
local function load(counter)
  local value = call('GET', counter.key)
  if not value then return end
  counter.is_newer = value:byte() ~= 1
  if counter.is_newer then return end
  local _, a, b, x, y = unpack(FORMAT, value)
  local written = #value > FORMAT_BYTES and unpack('<d', value, FORMAT_BYTES + 1)
    or counter.algorithm == FIXED and a or 0
  -- If the clock has stepped back, the counter moves back with it, as if no time had passed. A calendar
  -- window does not move, since its end is a time on that clock.
  if written > now and counter.algorithm ~= CALENDAR then a, counter.changed = a - (written - now), true end
  return a, b, x, y
end

-- Reads a fixed or calendar counter, and decides whether the units fit.
local function open_window(counter, this_start, this_end, next_end, seed_spent, seed_ends_in)
  local time, spent, leased, period = load(counter)
  local ends = time and (counter.algorithm == FIXED and time + counter.period or time)
  if not time and seed_ends_in > 0 then
    ends, spent, leased, period, counter.changed = now + seed_ends_in, seed_spent, 0, counter.period, true
  end
  local fresh_end = now + counter.period
  if counter.algorithm == CALENDAR then
    -- The node sends the boundaries around its own time. The first that is still ahead here is the end.
    fresh_end = this_start > now and this_start
      or this_end > now and this_end
      or next_end > now and next_end
      or fresh_end
  end
  if not ends or ends <= now or (time and spent == 0) then
    ends, spent, leased = fresh_end, 0, 0
  elseif period ~= counter.period then
    counter.changed = true
    if counter.algorithm == CALENDAR then ends = fresh_end end
  elseif time and not counter.changed then
    counter.expires = ends
  end
  counter.ends, counter.spent, counter.leased = ends, spent, leased
  counter.receipt = counter.algorithm == FIXED and ends - counter.period or ends
  counter.fits = spent + counter.units <= counter.count
end

-- Reads a smooth counter, and decides whether the units fit. `step` is the time in which they come back,
-- and `room` is the largest debt on top of which they fit. Each has a fraction of a microsecond.
local function open_smooth(counter, step, fraction, room, room_fraction, seed_ends_in)
  local paid, part, count, period = load(counter)
  if not paid then
    paid, part, counter.changed = now + seed_ends_in, 0, seed_ends_in > 0
  elseif paid < now then
    paid, part = now, 0
  elseif count ~= counter.count or period ~= counter.period then
    local owed = ((paid - now) * count + part) / period
    paid, part, counter.changed = now + math.floor(owed * counter.period / counter.count), 0, true
  end
  counter.ends, counter.part, counter.step, counter.fraction = paid, part, step, fraction
  counter.fits = paid - now < room or (paid - now == room and part <= room_fraction)
end

-- Spends the units if `sign` is 1, and gives them back if it is -1.
local function spend(counter, sign)
  counter.changed = true
  if counter.algorithm ~= SMOOTH then
    local spent = counter.spent + sign * counter.units
    counter.spent = spent < 0 and 0 or spent > MAX_SPENT and MAX_SPENT or spent
    return
  end
  local part = counter.part + sign * counter.fraction
  local carry = math.floor(part / counter.count)
  counter.ends, counter.part = counter.ends + sign * counter.step + carry, part - carry * counter.count
  if counter.ends < now then counter.ends, counter.part = now, 0 end
end

-- Lets no slot last longer than one period from now. After the clock steps back, a dead node's slots
-- would otherwise last that much longer.
local function shorten_slots(counter)
  local latest = string.format('%d', now + counter.period)
  for _, slot in ipairs(call('ZRANGEBYSCORE', counter.key, '(' .. latest, '+inf')) do
    call('ZADD', counter.key, latest, slot)
  end
end

-- Reads the operation at `offset` and its counter into `counter`. Returns whether its group continues,
-- and the offset of the next operation. `a`, `b`, `x` and `y` are `Entry::algorithm_arguments`.
local function open(counter, key, operations, offset)
  local continues, op, algorithm, count, period, units, a, b, x, y, seed_spent, seed_ends_in, receipt_sent, rest =
    unpack('<BBBdddddddddd', operations, offset)
  counter.key, counter.op, counter.algorithm, counter.count, counter.period, counter.units, counter.receipt_sent =
    key, op, algorithm, count, period, units, receipt_sent
  counter.changed, counter.expires, counter.is_newer, counter.part = false, false, false, 0
  if algorithm == CONCURRENT then
    call('ZREMRANGEBYSCORE', key, '-inf', string.format('%d', now))
    counter.slot, rest = unpack('c16', operations, rest)
    counter.spent, counter.ends, counter.receipt = call('ZCARD', key), now, 0
    counter.fits = counter.spent < count
    if not counter.fits then shorten_slots(counter) end
  elseif algorithm == SMOOTH then
    counter.spent, counter.receipt = 0, false
    open_smooth(counter, a, b, x, y, seed_ends_in)
  else
    open_window(counter, a, b, x, seed_spent, seed_ends_in)
    if op == LEASE then counter.used, counter.wanted, rest = y, unpack('<d', operations, rest) end
  end
  if units == 0 then counter.fits = true end
  return continues == 1, rest
end

-- Takes, renews or frees a request's slot under a concurrent limit.
local function change_slots(counter, takes)
  local expires = string.format('%d', now + counter.period)
  if takes then
    counter.spent = counter.spent + call('ZADD', counter.key, expires, counter.slot)
  elseif counter.op == RENEW then
    call('ZADD', counter.key, 'XX', expires, counter.slot)
  elseif counter.op == REFUND then
    call('ZREM', counter.key, counter.slot)
  end
  if takes or counter.op == RENEW then call('PEXPIRE', counter.key, counter.period / 1000) end
end

-- Settles a lease, of which `units` have come back unused, and returns the size of the next. A hundredth
-- of the limit may be on lease at once. One node gets at most half of what is left of that, so that
-- the others get some too.
local function lease(counter)
  counter.leased = math.max(0, counter.leased - counter.used - counter.units)
  local free = math.floor((math.floor(counter.count / 100) - counter.leased) / 2)
  local taken = math.max(0, math.min(counter.wanted, free, counter.count - counter.spent))
  counter.spent, counter.leased = counter.spent + taken, counter.leased + taken
  return taken
end

-- Applies the operation, and returns its response. A negative `receipt_sent` matches any window.
local function close(counter, all_fit)
  local op = counter.op
  local takes = counter.units > 0 and (op == OVERDRAW or (op <= SHADOW and all_fit and counter.fits))
  local taken = takes and counter.units or 0
  if counter.algorithm == CONCURRENT then
    change_slots(counter, takes)
  elseif op == RESET then
    -- An empty counter stays for a window, so that no node fills the gap from its mirror.
    save(counter, now + counter.period, 0, 0, counter.count, counter.period)
  else
    if takes then
      spend(counter, 1)
    elseif op == REFUND and counter.algorithm == SMOOTH then
      if counter.receipt_sent >= 0 and counter.receipt_sent - now < counter.step then
        counter.step, counter.fraction = math.max(0, counter.receipt_sent - now), 0
      end
      spend(counter, -1)
    elseif op >= REFUND and counter.spent > 0
      and (counter.receipt_sent == counter.receipt or counter.receipt_sent < 0) then
      spend(counter, -1)
      if op == LEASE then taken = lease(counter) end
    end
    -- A read changes nothing, since the node that reads may not know the caller's rate.
    if op <= SHADOW and counter.units == 0 then counter.changed = false end
    if counter.changed and counter.algorithm == SMOOTH then
      save(counter, counter.ends + 1, counter.ends, counter.part, counter.count, counter.period)
    elseif counter.changed then
      save(counter, counter.ends, counter.receipt, counter.spent, counter.leased, counter.period)
    end
  end
  return pack('<dddddd', counter.fits and 1 or 0, taken, counter.spent,
    counter.ends - now, counter.part, counter.receipt or counter.ends)
end

-- The tables in `group` are reused for each group, since making a table costs as much as a GET.
local operations, offset = ARGV[1], 1
local group, size, all_fit, has_newer, responses = {}, 0, true, false, { pack('<d', now) }
for i, key in ipairs(KEYS) do
  if offset > #operations then break end
  size = size + 1
  local counter = group[size] or {
    key = key, op = 0, algorithm = 0, count = 0, period = 0, units = 0, receipt_sent = 0,
    changed = false, expires = false, part = 0, spent = 0, ends = 0, receipt = 0, fits = false,
    leased = 0, is_newer = false,
  }
  local continues
  continues, offset = open(counter, key, operations, offset)
  group[size], all_fit, has_newer =
    counter, all_fit and (counter.fits or counter.op ~= CHARGE), has_newer or counter.is_newer
  if not continues then
    for index = 1, size do
      -- A group with a counter in a newer format is left alone, and the others go on.
      responses[1 + i - size + index] = has_newer and pack('<dddddd', 2, 0, 0, 0, 0, 0)
        or close(group[index], all_fit)
    end
    size, all_fit, has_newer = 0, true, false
  end
end
return table.concat(responses)
