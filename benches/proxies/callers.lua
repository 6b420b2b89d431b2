-- Requests from 100,000 callers, made beforehand so that wrk spends little on each.
local requests, turn = {}, 0

function init()
  for caller = 0, 99999 do
    local low, middle, high = caller % 256, math.floor(caller / 256) % 256, math.floor(caller / 65536)
    local address = string.format('11.%d.%d.%d', low, middle, high)
    requests[caller] = wrk.format(nil, nil, { Host = 'localhost', ['X-Forwarded-For'] = address })
  end
end

function request()
  turn = (turn + 7919) % 100000
  return requests[turn]
end
