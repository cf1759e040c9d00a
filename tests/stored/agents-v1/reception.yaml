version: 1
session:
  tools:
    - type: mcp
      server_label: diary
      server_url: http://127.0.0.1:9/mcp
      authorization: token-0123456789
      headers:
        X-Branch: 007
      allowed_tools: [book]
holding_phrase: One moment, please.
end_call: true
transfer:
  desk:
    to: sip:desk@pbx.example
    description: A person at the front desk
  nurse: tel:+15555550100
