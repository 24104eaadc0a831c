#!lua flags=allow-oom
-- Keeps one kind's accounts, and returns the entries that must go. The values lie in other cluster slots, so
-- the caller deletes them. It runs on a full server too, or nothing could ever be pruned there.
local used, sizes, expiries, added, totals, counters = unpack(KEYS)
local request = cjson.decode(ARGV[1])
local gone, evictions = {}, 0

local function forget(entry)
    local size = redis.call('HGET', sizes, entry)
    if size then
        redis.call('HINCRBY', totals, 'bytes', '-' .. size)
        redis.call('HDEL', sizes, entry)
    end
    for _, order in ipairs({used, expiries, added}) do
        redis.call('ZREM', order, entry)
    end
end

local function drop(entry)
    forget(entry)
    gone[#gone + 1] = entry
end

local function highest(order)
    return tonumber(redis.call('ZRANGE', order, -1, -1, 'WITHSCORES')[2]) or 0
end

-- A server short of memory may evict one of these keys alone. The accounts then start again.
local entries = redis.call('ZCARD', used)
if entries == 0 or entries ~= redis.call('HLEN', sizes) or redis.call('HEXISTS', totals, 'bytes') == 0 then
    redis.call('UNLINK', used, sizes, expiries, added)
    redis.call('HDEL', totals, 'bytes')
end

if request.default_budget then redis.call('HSETNX', totals, 'budget', request.default_budget) end
if request.budget then redis.call('HSET', totals, 'budget', request.budget) end
local budget = tonumber(redis.call('HGET', totals, 'budget')) or math.huge

-- A new value has replaced the one that expired under its name.
for _, change in ipairs(request.changes) do
    if change.size then forget(change.entry) end
end
for _, entry in ipairs(redis.call('ZRANGE', expiries, 0, request.now, 'BYSCORE', 'LIMIT', 0, request.limit)) do
    drop(entry)
end

-- From the time, so that serials keep growing when a server has lost its data.
local clock = redis.call('TIME')
local serial, use = math.max(highest(added), clock[1] * 1e6 + clock[2]), highest(used)
for _, change in ipairs(request.changes) do
    local entry = change.entry
    if change.removed or tonumber(change.size or 0) > budget then
        drop(entry)
    elseif change.size or redis.call('ZSCORE', used, entry) then
        use, serial = use + 1, serial + 1
        redis.call('ZADD', used, use, entry)
        if change.expires and change.size then
            redis.call('ZADD', expiries, change.expires, entry)
        elseif change.expires then
            redis.call('ZADD', expiries, 'XX', 'GT', change.expires, entry)
        end
        if change.size then
            redis.call('HSET', sizes, entry, change.size)
            redis.call('HINCRBY', totals, 'bytes', change.size)
            if request.followed then redis.call('ZADD', added, serial, entry) end
        end
    end
end

local function bytes()
    return tonumber(redis.call('HGET', totals, 'bytes')) or 0
end

while #gone < request.limit and bytes() > math.min(budget, tonumber(request.max_bytes) or budget) do
    drop(redis.call('ZRANGE', used, 0, 0)[1])
    evictions = evictions + 1
end

if evictions > 0 and not request.max_bytes then redis.call('HINCRBY', counters, 'evictions', evictions) end
for name, count in pairs(request.counts) do
    redis.pcall('HINCRBY', counters, name, count) -- A counter that overflows must not cost the evictions.
end
return {evictions, gone, redis.call('HGET', totals, 'budget')}
