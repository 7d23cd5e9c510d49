# A standing server, and with `--profile device` one device. docs/operations.md says how to use them.

name: fedge

services:
  server:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: server
      args:
        EXTRAS: ${FEDGE_SERVER_EXTRAS:-server}
    command: [serve, --queue, --home, home, --listen, "0.0.0.0:8883", --page, "0.0.0.0:11880"]
    hostname: server # Invites name this host unless they are given another.
    environment:
      FEDGE_PAGE_TOKEN: ${FEDGE_PAGE_TOKEN:?Set it to 16 or more random characters}
    ports:
      - "8883:8883"
      - "127.0.0.1:11880:11880"
    volumes:
      - server:/var/lib/fedge
      - invites:/invites
      - ${FEDGE_JOBS:-./jobs}:/jobs:ro
    init: true
    restart: unless-stopped
    stop_grace_period: 60s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits:
      nofile: 131072

  device:
    profiles: [device]
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: device
      args:
        EXTRAS: ${FEDGE_DEVICE_EXTRAS:-}
    volumes:
      - device:/var/lib/fedge
      - invites:/invites:ro
      - ${FEDGE_DATA:-./data}:/data:ro
    init: true
    restart: unless-stopped
    stop_grace_period: 20s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  server:
  device:
  invites:
