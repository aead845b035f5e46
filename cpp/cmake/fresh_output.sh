# A compiler launcher that deletes the old output first.
#
# ccache takes an existing precompiled header for an input of the command that rebuilds it, and keys
# the new one on the old one instead of on the headers. That folder would stop sharing with others.
previous=
for word; do
  if [ "$previous" = -o ]; then rm -f -- "$word"; fi
  previous=$word
done
exec "$@"
