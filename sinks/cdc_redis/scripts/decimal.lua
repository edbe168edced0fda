-- Exact arithmetic on decimal strings of any length, such as '-12.30'.
local LIMB = 14 -- digits that a Lua number adds exactly
local BASE = 1e14

local function is_decimal(text)
  return is_text(text) and (text:find('^%-?%d+$') or text:find('^%-?%d+%.%d+$')) ~= nil
end

local function split_decimal(text)
  return text:match('^(%-?)(%d+)%.?(%d*)$')
end

local function join_decimal(sign, whole, fraction)
  return sign .. whole .. (fraction == '' and '' or '.') .. fraction
end

local function negated(text)
  return text:sub(1, 1) == '-' and text:sub(2) or '-' .. text
end

-- The digits of a + factor * b, which are equally long, and whether that is below zero.
local function add_digits(a, b, factor)
  local limbs, carry = {}, 0
  for limb = #a / LIMB, 1, -1 do
    local first, last = (limb - 1) * LIMB + 1, limb * LIMB
    local sum = tonumber(a:sub(first, last)) + factor * tonumber(b:sub(first, last)) + carry
    carry = sum < 0 and -1 or sum >= BASE and 1 or 0
    limbs[limb] = string.format('%014.0f', sum - carry * BASE)
  end
  return table.concat(limbs), carry < 0
end

local function add_decimals(a, b)
  local sign, a_whole, a_fraction = split_decimal(a)
  local b_sign, b_whole, b_fraction = split_decimal(b)
  local scale = math.max(#a_fraction, #b_fraction)
  local width = math.ceil((math.max(#a_whole, #b_whole) + 1 + scale) / LIMB) * LIMB -- with room for a carry
  local function aligned(whole, fraction)
    return ('0'):rep(width - scale - #whole) .. whole .. fraction .. ('0'):rep(scale - #fraction)
  end
  a, b = aligned(a_whole, a_fraction), aligned(b_whole, b_fraction)
  local digits, below_zero = add_digits(a, b, sign == b_sign and 1 or -1)
  if below_zero then
    sign, digits = b_sign, add_digits(b, a, -1)
  end
  local first, point = digits:find('[1-9]'), width - scale
  return join_decimal(first and sign or '', digits:sub(math.min(first or point, point), point), digits:sub(point + 1))
end

local function cut_to_scale(text, scale)
  local sign, whole, fraction = split_decimal(text)
  return join_decimal(sign, whole, fraction:sub(1, scale))
end

