defaults:
  - _self_

port: null
max_id: 10
baud_rates: [1000000, 57600, 115200, 500000]
timeout: 0.02            # seconds to wait for a reply
