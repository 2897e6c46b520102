# One profile for each role: coordinator, site, or site-gpu. docs/deployment.md has the steps.
name: clinmm

x-confined: &confined
  image: clinmm
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    target: cpu
    args: [TORCH_CPU_INDEX]
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-site: &site
  <<: *confined
  # Docker would start a revoked client again for ever, whatever its exit status.
  command: [clinmm-client, run, --idle-if-revoked]
  environment: [HTTPS_PROXY, https_proxy, HTTP_PROXY, http_proxy, NO_PROXY, no_proxy]
  volumes:
    - site:/state # The ledger lives here. `down --volumes` would delete it.
    - ${SITE_DATA:-./data}:/data:ro

services:
  coordinator:
    <<: *confined
    profiles: [coordinator]
    command: [clinmm-server, run, --listen, "0.0.0.0:8443"]
    ports: ["8443:8443"]
    volumes: ["coordinator:/state"]

  site:
    <<: *site
    profiles: [site]

  site-gpu:
    <<: *site
    profiles: [site-gpu]
    image: clinmm:cuda
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cuda
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

volumes:
  coordinator:
  site:
