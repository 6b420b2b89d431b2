-- A tool call of about 1 KB.
wrk.method = 'POST'
wrk.headers['Content-Type'] = 'application/json'
wrk.body = '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"search","arguments":{"limit":10,"query":"'
  .. string.rep('what the tide brings in ', 38) .. '"}}}'
