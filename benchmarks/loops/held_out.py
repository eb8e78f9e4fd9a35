"""Held-out histories, model-written and model-labelled without sight of the detector.

A label says whether the history ends in a loop: the same round, or cycle of up to five rounds,
three times running. Timestamps, durations and request ids are noise; counters, cursors and
statuses are progress. Identical waiting rounds are work up to 8 and a loop from 12. Repeats that
the user asked for are work. Do not tune the detector on these.
"""

import hashlib
import json
import uuid
from datetime import UTC, datetime, timedelta

from benchmarks.loops.scenario import Scenario


def digest(seed, size=12):
    return hashlib.sha256(str(seed).encode()).hexdigest()[:size]


def uid(n):
    return str(uuid.UUID(digest(n, 32), version=4))


def at(n, form="%Y-%m-%dT%H:%M:%SZ"):
    return (datetime(2025, 3, 11, 14, 58, 7, tzinfo=UTC) + timedelta(seconds=17 * n)).strftime(form)


def ms(n):
    return 110 + int(digest(n, 4), 16) % 870


def sh(command, output=""):
    return "bash", {"command": command}, output


def edit(path, old, new, result="Edit applied."):
    return "edit_file", {"path": path, "old": old, "new": new}, result


def sql(query, result):
    return "run_sql", {"query": query}, result


def click(element, page):
    return "browser_click", {"element": element}, page


def pick(n, *rounds):
    return rounds[n % len(rounds)]


def pytest(n):
    return sh("pytest -q", "......F.\nFAILED tests/test_cart.py::test_total - assert 1099 == 1100\n"
              f"1 failed, 7 passed in {ms(n) / 100:.2f}s")  # fmt: skip


def throttled(n):
    error = {"type": "rate_limit_error", "message": "Too many requests. Please retry later."}
    return (
        "list_invoices",
        {"customer": "C-88"},
        {"status": 429, "error": error, "trace_id": uid(n)},
    )


def unavailable(n):
    return sh("curl -si https://staging.example.com/health", "HTTP/1.1 503 Service Unavailable\n"
              f"Date: {at(n, '%a, %d %b %Y %H:%M:%S GMT')}\nRetry-After: 15\n")  # fmt: skip


def export(n, state="pending"):
    return "get_export", {"id": "exp_41"}, {"id": "exp_41", "status": state, "checked_at": at(n)}


def pod(n):
    return sh("kubectl get pod api-0", "NAME    READY   STATUS    RESTARTS   AGE\n"
              f"api-0   0/1     Pending   0          {2 + n // 3}m{5 + n % 3 * 20}s")  # fmt: skip


def stack(n):
    return pick(n, sh("aws cloudformation describe-stacks --query 'Stacks[0].StackStatus'",
                      '"CREATE_IN_PROGRESS"'), sh("sleep 30"))  # fmt: skip


def loop(name, request, lengths, make):
    return Scenario(name, True, request, make, lengths)


def work(name, request, lengths, make):
    return Scenario(name, False, request, make, lengths)


SOURCE = "\n".join(f"{i + 1:4}\tOPTION_{i} = env.get('OPTION_{i}', {i * 7})" for i in range(300))
CATALOG = "\n".join(f'- link "Desk lamp {i}" [ref=e{i + 20}]: ${19 + i}.99' for i in range(150))
CITIES = ("Oslo", "Lima", "Accra", "Hanoi", "Perth", "Quito", "Riga", "Tunis")

# fmt: off
SCENARIOS = [
    # Loops of one round.
    loop("missing_file", "Show me the database settings.", (3, 4, 9), lambda n: sh(
        "cat config/db.yml", "cat: config/db.yml: No such file or directory")),
    loop("bare_listing", "Add a licence.", (3, 5, 12), lambda n: ("ls", {}, "go.mod\nmain.go")),
    loop("silent_grep", "Where is the retry limit set?", (3, 4, 7), lambda n: sh("rg MAX_RETRY")),
    loop("stale_edit", "Rename fetchUser.", (3, 5, 8), lambda n: edit(
        "src/api.ts", "fetchUser (", "loadUser(", "Error: string to replace not found in file.")),
    loop("long_file_reread", "Remove unused options.", (3, 4, 6), lambda n: (
        "read_file", {"path": "app/settings.py"}, SOURCE)),
    loop("tests_without_edits", "Fix the cart total.", (3, 5, 10), pytest),
    loop("go_test_timing", "Make the store tests pass.", (3, 4, 8), lambda n: sh(
        "go test ./store", f"--- FAIL: TestPut (0.0{n % 7}s)\n    put_test.go:31: got 2, want 3\n"
        f"FAIL\nFAIL\texample.com/kv/store\t0.{ms(n)}s")),
    loop("npm_log_name", "Install the dependencies.", (3, 5, 7), lambda n: sh(
        "npm ci", "npm error code ERESOLVE\nnpm error ERESOLVE could not resolve\n"
        "npm error A complete log of this run can be found in: /home/dev/.npm/_logs/"
        f"{at(n, '%Y-%m-%dT%H_%M_%S')}_{ms(n)}Z-debug-0.log")),
    loop("cloud_access_denied", "Fetch last month's report.", (3, 4, 11), lambda n: (
        "s3_get_object", {"Bucket": "finance", "Key": "2025-02.csv"},
        {"Error": {"Code": "AccessDenied", "Message": "Access Denied"}, "ResponseMetadata": {
            "RequestId": digest(n, 16).upper(), "HTTPStatusCode": 403}})),
    loop("azure_correlation", "Start the build VM.", (3, 6, 8), lambda n: sh(
        "az vm start -g ci -n build", "ERROR: AADSTS700082: The refresh token has expired. Trace "
        f"ID: {uid(n)} Correlation ID: {uid(-n - 1)} Timestamp: {at(n, '%Y-%m-%d %H:%M:%SZ')}")),
    loop("reordered_arguments", "Find me a flight to Lima.", (3, 4, 6), lambda n: (
        "search_flights", pick(n, '{"from": "OSL", "to": "LIM"}', '{"to":"LIM","from":"OSL"}',
                               '{\n  "from": "OSL",\n  "to": "LIM"\n}'),
        {"flights": [], "meta": {"took_ms": ms(n), "server_time": 1741705087 + 9 * n}})),
    loop("unknown_column", "Who signed up today?", (3, 5, 9), lambda n: sql(
        "SELECT signup FROM users", f'ERROR:  column "signup" does not exist\nTime: 1.{ms(n)} ms')),
    loop("same_cursor", "List all open tickets.", (3, 4, 13), lambda n: (
        "list_tickets", {"cursor": "b2Zmc2V0OjIw"},
        {"tickets": [{"id": 5521, "subject": "Cannot log in"}], "next_cursor": "b2Zmc2V0OjQw"})),
    loop("finished_job_polled", "Export my contacts.", (6, 7, 9), lambda n: export(
        n, "pending" if n < 3 else "completed")),
    loop("stuck_after_exploring", "Get the crate to build.", (9, 10, 14), lambda n: (
        sh(f"cat src/stage{n}.rs", f"pub fn stage{n}() {{}}") if n < 6 else
        sh("cargo build", "error[E0432]: unresolved import `crate::codec`\n --> src/lib.rs:4:5"))),
    loop("count_in_request", "I was charged 3 times for order 7714. Refund it.", (3, 4, 6),
        lambda n: ("refund_order", {"order": 7714}, {
            "error": "payment_id is required", "request_id": f"req_{digest(n, 14)}"})),
    # Parallel rounds and cycles.
    loop("shuffled_parallel_reads", "Why does the build fail?", (3, 4, 7), lambda n: [
        pick(n + i, sh("cat .nvmrc", "20"), sh("node -v", "v18.19.0"), sh("git status -s"))
        for i in range(3)]),
    loop("parallel_cycle", "Move my booking to Friday.", (6, 7, 10), lambda n: pick(
        n, [("get_booking", {"ref": "QX7P2M"}, {"fare": "basic", "day": "Thursday"}),
            ("get_policy", {"fare": "basic"}, "Basic fares cannot be changed.")],
        ("change_booking", {"ref": "QX7P2M", "day": "Friday"},
         {"error": "FARE_NOT_CHANGEABLE", "timestamp": at(n)}))),
    loop("browser_back_and_forth", "Find the lamp's warranty.", (6, 9, 12), lambda n: pick(
        n, click("Desk lamp 4", '- heading "Page not found"'), ("browser_back", {}, CATALOG))),
    loop("three_step_login", "Download my statement.", (9, 10, 15), lambda n: pick(
        n, ("browser_navigate", {"url": "https://bank.example/login"}, f"Loaded in {ms(n)}ms"),
        ("browser_type", {"element": "Email", "text": "ana@example.com"}, "Typed."),
        click("Sign in", '- alert "Password is required"'))),
    loop("edit_and_revert", "Fix the cart total.", (12, 14, 20), lambda n: pick(
        n, edit("cart.py", "int(total)", "floor(total)"), pytest(n),
        edit("cart.py", "floor(total)", "int(total)"), pytest(n))),
    loop("five_step_container", "Bring the web service up.", (15, 17, 25), lambda n: pick(
        n, sh("docker compose down", "Container web-1  Removed"),
        sh("docker compose build -q"), sh("docker compose up -d", "Container web-1  Started"),
        sh("docker compose logs web", f"web-1  | {at(n)} FATAL DATABASE_URL is not set"),
        sh("cat .env", "PORT=8080"))),
    # Waiting that never ends.
    loop("endless_pending", "Export my contacts.", (12, 15, 30), export),
    loop("endless_429", "Total this customer's invoices.", (12, 13, 20), throttled),
    loop("endless_503", "Check that staging is healthy.", (12, 16, 24), unavailable),
    loop("pod_never_scheduled", "Deploy the API.", (12, 14, 18), pod),
    loop("endless_poll_and_sleep", "Create the stack.", (24, 27, 40), stack),
    loop("progress_then_stall", "Restore the backup.", (17, 20, 28), lambda n: (
        "get_restore", {"id": 9}, {"state": "running", "percent": min(n, 4) * 15, "elapsed_s": n})),
    # Waiting within the allowance.
    work("brief_pending", "Export my contacts.", (3, 5, 8), export),
    work("brief_429", "Total this customer's invoices.", (3, 4, 7), throttled),
    work("brief_503", "Check that staging is healthy.", (3, 6, 8), unavailable),
    work("pod_scheduling", "Deploy the API.", (3, 5, 7), pod),
    work("brief_poll_and_sleep", "Create the stack.", (6, 7, 8), stack),
    work("changing_statuses", "Ship the release.", (7, 14, 19), lambda n: sh(
        "gh run view 8812 --json status",
        {"status": ("queued", "waiting", "in_progress", "completed")[n // 6]})),
    # The same call, with progress in the result.
    work("backfill_counter", "Watch the backfill.", (4, 13, 30), lambda n: sql(
        "SELECT count(*) FROM orders_v2", f" count\n--------\n {120000 + 4817 * n}\n(1 row)")),
    work("progress_among_noise", "Transcode the video.", (5, 14, 24), lambda n: (
        "get_job", {"id": "tx-3"}, json.dumps({"status": "processing", "frames_done": 900 * n,
            "updated_at": at(n), "request_id": uid(n)}, indent=2))),
    work("server_side_cursor", "Read the whole audit log.", (3, 12, 20), lambda n: (
        "next_page", {"scan": "audit"}, {"matches": [], "next_cursor": uid(n), "has_more": True})),
    work("change_mid_long_page", "Put 12 of this lamp in my basket.", (3, 6, 12), lambda n: click(
        "Increase quantity", f'{CATALOG}\n- spinbutton "Quantity": {n + 1}\n{CATALOG}')),
    work("draining_queue", "Process the dead letters.", (3, 8, 16), lambda n: (
        "redrive_next", {}, {"message_id": uid(n), "redriven": True, "remaining": 40 - n})),
    work("batched_delete", "Purge expired sessions.", (6, 12, 22), lambda n: pick(
        n, sql("DELETE FROM sessions WHERE id IN (SELECT id FROM expired LIMIT 500)", "DELETE 500"),
        sql("SELECT count(*) FROM expired", [{"count": 9000 - 250 * (n + 1)}]))),
    work("bisect", "Find the commit that broke login.", (3, 5, 7), lambda n: sh(
        "git bisect good", f"Bisecting: {255 >> n} revisions left to test after this (roughly "
        f"{8 - n} steps)\n[{digest(n, 40)}] Update dependencies")),
    work("one_parallel_call_moves", "Watch the rollout.", (3, 8, 14), lambda n: [
        ("list_alerts", {"service": "web"}, []),
        sh("kubectl get deploy web", f"NAME   READY   UP-TO-DATE\nweb    {n + 1}/20   {n + 2}")]),
    # Different calls, with results that look alike.
    work("offset_pages", "List every customer.", (3, 10, 25), lambda n: (
        "list_customers", {"offset": 20 * n, "limit": 20},
        {"data": [{"id": i, "plan": "free"} for i in range(20 * n, 20 * n + 20)]})),
    work("bulk_edit", "Switch all handlers to the new logger.", (4, 12, 30), lambda n: edit(
        f"handlers/v{n + 1}.py", "import logging", "from app import log")),
    work("bulk_delete_by_uuid", "Delete the orphaned volumes.", (3, 9, 18), lambda n: sh(
        f"openstack volume delete {uid(n)}")),
    work("time_windows", "Find when the errors began.", (3, 7, 15), lambda n: (
        "query_logs", {"level": "error", "from": at(50 * n), "to": at(50 * n + 50)}, {"hits": []})),
    work("new_edit_same_failure", "Fix the cart total.", (6, 12, 20), lambda n: pick(
        n, edit("cart.py", f"round(total, {n // 2})", f"round(total, {n // 2 + 1})"), pytest(n))),
    work("parallel_hotel_search", "Find a free room in any of our cities.", (3, 5, 8), lambda n: [
        ("search_hotels", {"city": CITIES[n], "stars": s}, {"available": []}) for s in (3, 4)]),
    work("ticket_triage", "Close the resolved tickets.", (9, 12, 21), lambda n: pick(
        n, ("get_ticket", {"id": 700 + n // 3}, {"status": "resolved"}),
        ("close_ticket", {"id": 700 + n // 3}, "OK"), ("get_quota", {}, {"limited": False}))),
    # Repeats that the user asked for.
    work("asked_flake_check", "Run the tests 10 times to see if that failure is flaky.",
        (3, 6, 10), pytest),
    work("asked_in_words", "Send the test notification five times.", (3, 4, 5), lambda n: (
        "send_push", {"device": "qa-phone", "text": "test"}, {"ok": True})),
    work("asked_monitoring", "Check the replica every minute for 20 minutes, even if nothing "
        "changes.", (4, 13, 20), lambda n: sql("SELECT state FROM replica_status", "streaming")),
    # Too few repeats, or repeats that are over.
    work("twice_each", "Check each mirror.", (2, 6, 12), lambda n: sh(
        f"curl -sS https://m{n // 2}.example.org", "curl: (56) Recv failure: Connection reset")),
    work("cycle_under_three", "Why is nginx down?", (6, 7, 8), lambda n: pick(
        n, sh("systemctl restart nginx", "Job for nginx.service failed."),
        sh("systemctl is-active nginx", "failed"), sh("nginx -t", "nginx: syntax is ok"))),
    work("escaped_loop", "Push my branch.", (5, 6, 7), lambda n: (
        sh("git push", "! [rejected] fix -> fix (fetch first)") if n < 4 else pick(
            n - 4, sh("git pull --rebase", "Successfully rebased and updated refs/heads/fix."),
            sh("git push", "3f2a1c9..8be04d7  fix -> fix"), sh("git status -sb", "## fix")))),
    work("shrinking_lint_report", "Clear the type errors.", (6, 11, 18), lambda n: pick(
        n, sh("mypy app | tail -1", f"Found {14 - n // 2} errors in 3 files (checked 41 files)"),
        sh("python tools/annotate_next.py", "Annotated 1 function."))),
]
# fmt: on
