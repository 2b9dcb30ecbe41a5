"""A minimal encoder of field-coded H.264, which libx264 cannot write. Macroblocks are raw PCM."""

import io
import re
from fractions import Fraction

import av

WIDTH, HEIGHT = 32, 64
KEYFRAME_INTERVAL = 4
FIELD_RATE = 50
PCM_MACROBLOCK = 25


def golomb(*values):
    return "".join(f"{value + 1:b}".zfill(2 * (value + 1).bit_length() - 1) for value in values)


def pack_unit(header, bits):
    bits += "1" + "0" * (-(len(bits) + 1) % 8)
    payload = int(bits, 2).to_bytes(len(bits) // 8)
    return b"\0\0\0\1" + bytes([header]) + re.sub(b"\0\0(?=[\0-\3])", b"\0\0\3", payload)


def encode_parameter_sets():
    # High profile, with one scaling list that ends early and one that is complete.
    sps = f"{100:08b}{0:08b}{40:08b}" + golomb(0, 1, 0, 0) + "01"
    sps += "1" + golomb(3, 20) + "1" + golomb(*[0] * 16) + "000000"
    sps += golomb(0, 0, 2, 2) + "0" + golomb(WIDTH // 16 - 1, HEIGHT // 32 - 1) + "0010"
    sps += f"100001{1:032b}{FIELD_RATE:032b}10000"  # the frame rate
    pps = golomb(0, 0) + "00" + golomb(0, 0, 0) + "000" + golomb(0, 0, 0) + "000"
    return pack_unit(0x67, sps) + pack_unit(0x68, pps)


def encode_picture(frame_index, luma, structure):
    """Return the access unit of a uniform "top" field, "bottom" field or "frame"."""
    frame_number = frame_index % KEYFRAME_INTERVAL
    is_bottom = structure == "bottom"
    is_idr = frame_number == 0 and not is_bottom
    bits = golomb(0, 7, 0) + f"{frame_number:04b}"
    bits += {"frame": "0", "top": "10", "bottom": "11"}[structure]
    bits += golomb(frame_index) if is_idr else ""
    bits += f"{2 * frame_number + is_bottom:06b}" + ("00" if is_idr else "0") + golomb(0)
    for _ in range(WIDTH * HEIGHT // (256 if structure == "frame" else 512)):
        bits += golomb(PCM_MACROBLOCK)
        bits += "0" * (-len(bits) % 8) + f"{luma:08b}" * 256 + f"{128:08b}" * 128
    units = pack_unit(0x09, "111") + (encode_parameter_sets() if is_idr else b"")
    return units + pack_unit(0x65 if is_idr else 0x61, bits)


def encode_field_coded_video(frame_count, muxer, *, fields_per_packet=1):
    """Encode at 25 fps, with a different brightness in each field. Every fifth frame is whole."""
    file = io.BytesIO()
    with av.open(file, "w", format=muxer) as container:
        stream = container.add_mux_stream("h264", rate=25, width=WIDTH, height=HEIGHT)
        for index in range(frame_count):
            structures = ["frame"] if index % 5 == 4 else ["top", "bottom"]
            pictures = [
                encode_picture(index, 20 + 10 * index + 5 * offset, structure)
                for offset, structure in enumerate(structures)
            ]
            pictures = [b"".join(pictures)] if fields_per_packet == 2 else pictures
            for offset, picture in enumerate(pictures):
                packet = av.Packet(picture)
                packet.stream = stream
                packet.time_base = Fraction(1, FIELD_RATE)
                packet.pts = packet.dts = 2 * index + offset
                packet.duration = 2 // len(pictures)
                packet.is_keyframe = index % KEYFRAME_INTERVAL == 0 and offset == 0
                container.mux(packet)
    return file.getvalue()
