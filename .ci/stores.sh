# shellcheck shell=bash
# Source this to run SeaweedFS (S3) and Azurite on loopback until the shell ends. Both have a bucket
# called `tests`. They are installed once, outside the checkout.

stores=${XDG_CACHE_HOME:-$HOME/.cache}/paramtree
[ -x "$stores/seaweedfs/bin/weed" ] ||
    micromamba create --yes --quiet --prefix "$stores/seaweedfs" --channel conda-forge seaweedfs
[ -x "$stores/azurite/node_modules/.bin/azurite-blob" ] ||
    npm install --silent --prefix "$stores/azurite" azurite@3

store_data=$(mktemp -d)
mkdir "$store_data/s3"
cat >"$store_data/keys.json" <<'JSON'
{"identities": [{"name": "tests", "actions": ["Admin", "Read", "Write", "List"],
                 "credentials": [{"accessKey": "test-key-id", "secretKey": "test-secret-key"}]}]}
JSON
"$stores/seaweedfs/bin/weed" server -dir="$store_data/s3" -ip=127.0.0.1 -ip.bind=127.0.0.1 \
    -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=32 -s3 -s3.port=19360 \
    -s3.port.iceberg=0 -s3.config="$store_data/keys.json" >"$store_data/s3.log" 2>&1 &
store_processes=$!
AZURITE_ACCOUNTS=tests:dGVzdC1zZWNyZXQta2V5 "$stores/azurite/node_modules/.bin/azurite-blob" \
    --blobHost 127.0.0.1 --blobPort 19361 --disableTelemetry --inMemoryPersistence \
    --skipApiVersionCheck --loose --silent >"$store_data/azure.log" 2>&1 &
store_processes+=" $!"
# shellcheck disable=SC2064
trap "kill -9 $store_processes; rm -rf '$store_data'" EXIT

export AWS_ENDPOINT=http://127.0.0.1:19360 AWS_ALLOW_HTTP=true AWS_REGION=us-east-1
export AWS_ACCESS_KEY_ID=test-key-id AWS_SECRET_ACCESS_KEY=test-secret-key
export AZURE_STORAGE_ENDPOINT=http://127.0.0.1:19361/tests AZURE_ALLOW_HTTP=true
export AZURE_STORAGE_ACCOUNT_NAME=tests AZURE_STORAGE_ACCOUNT_KEY=dGVzdC1zZWNyZXQta2V5
export PARAMTREE_TEST_BUCKETS=1

create_container() {
    local date signature
    date=$(LC_ALL=C date -u '+%a, %d %b %Y %H:%M:%S GMT')
    signature=$(printf 'PUT\n\n\n\n\n\n\n\n\n\n\n\nx-ms-date:%s\nx-ms-version:2023-11-03\n/tests/tests/tests\nrestype:container' "$date" |
        openssl dgst -sha256 -hmac test-secret-key -binary | base64)
    curl "$@" -H "x-ms-date: $date" -H 'x-ms-version: 2023-11-03' \
        -H "Authorization: SharedKey tests:$signature" "$AZURE_STORAGE_ENDPOINT/tests?restype=container"
}
patiently=(-sSf -o /dev/null -X PUT -H 'Content-Length: 0' --noproxy '*' --retry 90 --retry-delay 1 --retry-all-errors)
create_container "${patiently[@]}" 2>"$store_data/curl.log" &&
    curl "${patiently[@]}" --aws-sigv4 aws:amz:us-east-1:s3 --user test-key-id:test-secret-key \
        -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "$AWS_ENDPOINT/tests" 2>"$store_data/curl.log" ||
    { tail "$store_data"/*.log >&2 && false; }
