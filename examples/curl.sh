#!/bin/sh
curl -sS --fail-with-body "${SUFFICE_URL:-http://127.0.0.1:8000/v1}/chat/completions" \
  -H 'Content-Type: application/json' \
  -d '{"messages": [{"role": "user", "content": "What is 17 * 23?"}], "stop_policy": "confidence"}'
