#!/bin/bash
# Starts Asterisk with the .conf files beside this script. Only its dialplan can read the
# environment, so the addresses and passwords are written into files here.
set -euo pipefail
umask 077

fail() {
    echo "Asterisk cannot start: $1" >&2
    exit 1
}

# A value as a .conf file holds it, where a bare semicolon would start a comment.
setting() {
    printf '%s' "${!1//;/\\;}"
}

account() { # NAME PASSWORD_VARIABLE
    local password=${!2:-}
    [ "${#password}" -ge 16 ] || fail "$2 needs 16 characters or more. To make one: openssl rand -hex 12"
    cat <<END
[$1](phone)
auth = $1
aors = $1
[$1](registered)
[$1]
type = auth
username = $1
password = $(setting "$2")
END
}

trunk() {
    [ -n "${TRUNK_ADDRESSES:-}" ] || fail "TRUNK_HOST needs TRUNK_ADDRESSES, from which its calls come."
    cat <<END
[trunk](carrier)
aors = trunk
${TRUNK_USER:+outbound_auth = trunk}
[trunk]
type = aor
contact = sip:$(setting TRUNK_HOST)
[trunk]
type = identify
endpoint = trunk
match = $(setting TRUNK_ADDRESSES)
END
    [ -n "${TRUNK_USER:-}" ] || return 0
    [ -n "${TRUNK_PASSWORD:-}" ] || fail "TRUNK_USER needs TRUNK_PASSWORD."
    cat <<END
[trunk]
type = auth
username = $(setting TRUNK_USER)
password = $(setting TRUNK_PASSWORD)
END
    [ "${TRUNK_REGISTER:-yes}" = no ] || cat <<END
[trunk](registration)
outbound_auth = trunk
server_uri = sip:$(setting TRUNK_HOST)
client_uri = sip:$(setting TRUNK_USER)@$(setting TRUNK_HOST)
END
}

[ -n "${ANTIPHON_API_KEY:-}" ] || fail "ANTIPHON_API_KEY is not set."
# ASTERISK_ROOT is for an Asterisk that was unpacked, and not installed.
root=${ASTERISK_ROOT:-}
state=$(mktemp -d)
cp "$(dirname "$0")"/*.conf "$state"

{
    cat <<END
[udp]
type = transport
protocol = udp
bind = $PHONE_ADDRESS:$PHONE_PORT
END
    [ -z "${PHONE_PUBLIC_ADDRESS:-}" ] || cat <<END
external_signaling_address = $PHONE_PUBLIC_ADDRESS
external_media_address = $PHONE_PUBLIC_ADDRESS
local_net = 127.0.0.0/8,10.0.0.0/8,172.16.0.0/12,192.168.0.0/16
END
    account softphone SOFTPHONE_PASSWORD
    [ -z "${DESK_PASSWORD:-}" ] || account desk DESK_PASSWORD
    [ -z "${TRUNK_HOST:-}" ] || trunk
} >>"$state/pjsip.conf"

cat >"$state/websocket_client.conf" <<END
[antiphon]
type = websocket_client
connection_type = per_call_config
uri = ws://$ANTIPHON_SERVER/v1/phone/asterisk
protocols = media
username = asterisk
password = $(setting ANTIPHON_API_KEY)
connection_timeout = 3000
reconnect_attempts = 1
END

cat >"$state/asterisk.conf" <<END
[directories]
astetcdir => $state
astmoddir => $(echo "$root"/usr/lib/*/asterisk/modules)
astdatadir => $root/usr/share/asterisk
astvarlibdir => $state
astdbdir => $state
astkeydir => $state
astspooldir => $state
astrundir => $state
astlogdir => $state
astcachedir => $state
END

# Asterisk complains of each of these that is missing. Empty, they turn their features off.
for name in acl ccss cdr cel chan_websocket features manager pjproject stasis udptl; do
    touch "$state/$name.conf"
done

# Antiphon is reached directly, whatever proxy Docker has been told of.
export no_proxy='*'
exec asterisk -f -n -C "$state/asterisk.conf"
