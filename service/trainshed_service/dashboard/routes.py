"""The dashboard's page and files. They hold no data, so they need no token."""

from fastapi import APIRouter, HTTPException, Request, Response

from trainshed_service.dashboard.assets import Asset, find_asset, page

router = APIRouter(include_in_schema=False)

_READ = ["GET", "HEAD"]
# plotly.js adds an empty <style> element and fills it through the CSS object model.
_EMPTY_STYLE = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY_STYLE}; "
        "img-src 'self' blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@router.api_route("/", methods=_READ)
@router.api_route("/jobs", methods=_READ)
@router.api_route("/jobs/{job_id}", methods=_READ)
@router.api_route("/jobs/{job_id}/{tab}", methods=_READ)
@router.api_route("/sweeps", methods=_READ)
@router.api_route("/sweeps/{sweep_id}", methods=_READ)
@router.api_route("/sweeps/{sweep_id}/{tab}", methods=_READ)
@router.api_route("/compare", methods=_READ)
@router.api_route("/submit", methods=_READ)
@router.api_route("/cluster", methods=_READ)
@router.api_route("/users", methods=_READ)
@router.api_route("/users/{name}/tokens", methods=_READ)
@router.api_route("/tokens", methods=_READ)
def view(request: Request) -> Response:
    return _respond(request, page(), lasting=False)


@router.api_route("/assets/{version}/{name:path}", methods=_READ)
def asset(request: Request, version: str, name: str) -> Response:
    found = find_asset(name)
    if found is None:
        raise HTTPException(404, "the dashboard has no such file")
    # A page that was open during an upgrade asks under the old version.
    return _respond(request, found, lasting=version == found.version)


def is_for_a_person(request: Request) -> bool:
    """Whether a browser asks for a page. The API's own paths have a user, and answer in JSON."""
    return "text/html" in request.headers.get("Accept", "") and "user" not in request.scope


def unknown_view() -> Response:
    """The page, which says for itself that nothing is at its address."""
    return Response(page().content, 404, _SECURITY_HEADERS, page().media_type)


def _respond(request: Request, asset: Asset, *, lasting: bool) -> Response:
    etag = f'W/"{asset.version}"'
    headers = _SECURITY_HEADERS | {
        "Cache-Control": "public, max-age=31536000, immutable" if lasting else "no-cache",
        "ETag": etag,
    }
    if etag in request.headers.get("If-None-Match", ""):
        return Response(status_code=304, headers=headers)
    return Response(asset.content, media_type=asset.media_type, headers=headers)
