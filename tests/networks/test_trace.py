import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npusim
from npusim.base.errors import InputError
from npusim.networks.model import Group, Lengths, reader_for
from npusim.networks.readers.csv.reader import TraceReader

CONV_HEADER = "Layer name, IFMAP Height, IFMAP Width, Filter Height, Filter Width, Channels, "
CONV_HEADER += "Num Filter, Strides,\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "net.csv"

    def layers(text, batch=1, **options):
        path.write_bytes(text.encode())
        os.utime(path, (0, 0))  # an edit must be seen even where size and time stay the same
        return TraceReader(**options).read(path, Lengths()).network(Group(batch)).layers

    return layers


def shapes(layers):
    return [(layer.name, layer.groups, layer.m, layer.n, layer.k) for layer in layers]


def test_a_gemm_trace_is_a_chain_and_batch_multiplies_m(read):
    first, second = read("name,m,n,k\na,2,3,5\nb,2,7,4\n", batch=10)
    assert shapes([first, second]) == [("a", 1, 20, 3, 5), ("b", 1, 20, 7, 4)]
    assert (first.inputs, first.external_elements, first.output_elements) == ((), 100, 60)
    assert (second.inputs, second.input_elements, second.external_elements) == ((0,), 80, 0)
    assert (first.weight_elements, second.weight_elements) == (15, 28)


@pytest.mark.parametrize(
    "text",
    [
        "K;Name;N;M;notes\r\n5;a;3;2;first\r\n",
        "name,k,n,m\na,5,3,2\n",
        "layer,k,n,m\na,5,3,2\n",
        "Layer Name, M, N, K, Sparsity,\nEncoder,\na, 2, 3, 5, 3:4,\n",
        "Layer,M,N,K,MACs\na,2,3,5,30\n",
        "a,2,3,5,\n",
        "layer,name,m,n,k\n1,a,2,3,5\n",
    ],
)
def test_columns_are_found_by_name_or_by_position(read, text):
    assert shapes(read(text)) == [("a", 1, 2, 3, 5)]


def test_optional_columns(read):
    layers = read(
        "name,m,n,k,groups,has_weights,inputs,count\n"
        "q,4,8,8,,,,\nk,4,8,8,,,none,\nscores,4,4,4,2,no,q+k,\nfc,4,8,8,,,,2\n",
        batch=3,
    )
    assert [layer.name for layer in layers] == ["q", "k", "scores", "fc", "fc#2"]
    assert [layer.inputs for layer in layers] == [(), (), (0, 1), (2,), (3,)]
    scores = layers[2]
    assert (scores.kind, scores.groups, scores.m, scores.weight_elements) == ("attention", 6, 4, 0)


def test_a_profile_is_taken_as_given_and_never_scaled(read):
    text = "name,compute_us,weight_bytes\na,1.5,0\nb,2,1e6\n"
    assert [(each.given_ps, each.given_bytes) for each in read(text)] == [
        (1_500_000, 0),
        (2_000_000, 1_000_000),
    ]
    with pytest.raises(InputError, match="can't be scaled: the trace has batch 1, not 4"):
        read(text, batch=4)
    by_batch = "name,compute_us,weight_bytes,batch\na,1,8,1\na,3,8,4\n"
    assert [(each.name, each.given_ps) for each in read(by_batch, 4)] == [("a", 3_000_000)]


def test_convolutions_follow_scale_sims_rules(read):
    rows = "c, 8, 7, 3, 2, 5, 6, 2,\nDP_c, 4, 4, 3, 3, 6, 1, 1,\nc, 2, 2, 1, 1, 6, 9, 1\n"
    layers = read(CONV_HEADER + rows)
    assert shapes(layers) == [("c", 1, 4 * 4, 6, 30), ("DP_c", 6, 4, 1, 9), ("c#2", 1, 4, 9, 6)]
    assert layers[0].external_elements == 8 * 7 * 5


def test_a_ninth_cell_counts_only_under_its_name(read):
    row = "c, 9, 9, 1, 1, 1, 1, 1, 4,\n"
    with pytest.raises(InputError, match="line 2: the row has more sizes than its 7"):
        read(CONV_HEADER + row)
    assert read(CONV_HEADER.strip() + " Note\n" + row)[0].m == 81
    assert read(CONV_HEADER.strip() + " Batch Size\n" + row)[0].m == 4 * 81
    assert read(CONV_HEADER.strip() + " Stride Width\n" + row)[0].m == 9 * 3


@pytest.mark.parametrize(
    ("text", "macs"),
    [("Layer,M,N,K,\nc,4,4,3,3,2,5,1,\n", 4 * 5 * 18), (CONV_HEADER + "a,2,3,5,\nb,1,1,1,\n", 30)],
)
def test_rows_overrule_a_header_only_when_told_to(read, text, macs):
    with pytest.raises(InputError, match="line 2"):
        read(text)
    assert read(text, layout="scalesim")[0].macs == macs


@pytest.mark.parametrize(
    "text",
    [
        "name,in_h,in_w,in_channels,out_channels,kernel_h,kernel_w,stride\nc,9,11,3,64,5,7,2",
        "Layer;Cin;Cout;Kh;Kw;Stride;Height;Width\nc;3;64;5;7;2;9;11",
        "name,H,W,C,K,R,S,U,padding\nc,9,11,3,64,5,7,2,0",
        "H,W,R,S,C,M,U,layer\n9,11,5,7,3,64,2,c",
    ],
)
def test_a_convolutions_own_header_is_read_by_name(read, text):
    assert shapes(read(text)) == [("c", 1, 3 * 3, 64, 5 * 7 * 3)]


PROFILE = "name,compute_us,weight_bytes\n"


@pytest.mark.parametrize(
    ("text", "line"),
    [
        *(
            (f"{PROFILE}in,7,100\nout,12,250\n{name},19,350\n", 4)
            for name in ("Sum", "", "Subtotal", "TOTAL:", "Total (us)", "all layers", "Gesamt", "Σ")
        ),
        (PROFILE + "in,7,100\nout,12,250\nSum,19,0\n", 4),
        (PROFILE + "in,7,100\nout,12,250\nAverage,9.5,175\n", 4),
        (PROFILE + "in,7,100\nSum,7,100\n", 3),
        (PROFILE + "sum,19,350\nin,7,100\nout,12,250\n", 2),
        (PROFILE + "in,7,100\nmid,12,250\nblock 1 total,19,350\nout,1,1\n", 4),
        (PROFILE + "in,7,100\nmid,12,250\n,19,350\nout,1,1\n", 4),
        (PROFILE + "in,7.01,100\nmid,12,250\nout,1,1\nMyNet,20,351\n", 5),
        ("compute_us,weight_bytes\n7,100\n12,250\n19,350\n", 4),
        ("name,compute_us,weight_bytes,count\nin,1,5,2\nout,2,5,3\nSum,8,25,\n", 4),
        ("id,op,compute_us,weight_bytes\n1,in,1,5\n2,out,2,6\n3,Sum,3,11\n", 4),
        (PROFILE + "in,7,100\nout,12,250\nMax,12,250\n", 4),
        (PROFILE + "in,7,100\nout,12,250\nTotal with overheads,22,350\n", 4),
        ("op,m,n,k\nup,1,2,3\ndown,4,5,6\nSum,5,7,9\n", 4),
        ("Layer,M,N,K,\nup,1,2,3,\ndown,4,5,6,\n,5,7,9,\n", 4),
        (CONV_HEADER + "a,4,4,1,1,2,2,1\nb,4,4,3,3,2,2,1\nSum,8,8,4,4,4,4,2\n", 4),
    ],
)
def test_a_row_of_totals_is_refused(read, text, line):
    with pytest.raises(InputError, match=f"line {line}: a row of totals would count twice"):
        read(text)


@pytest.mark.parametrize(
    "rows",
    [
        "in,10,100\nmid,20,200\nout,30,300",
        "a,1,1\nb,1,1\nc,2,2\nd,4,4",
        "fc1,1,1\nfc2,1,1\nfc3,2,2\nfc4,4,4",
        "left,7,100\nright,12,250\nsum,1,0",
        "conv,7,100\nmean,1,0\ntotal_loss,2,0",
        "fc,7,100\nall_gather,7,100\navg_pool,7,100",
        "\n".join(f",{2**power},{2**power}" for power in range(12)),
        "x,7,100\n,7,100\ny,1,1",
    ],
)
def test_a_layer_that_only_looks_like_a_total_is_kept(read, rows):
    assert len(read(PROFILE + rows)) == rows.count("\n") + 1


def test_the_layout_option_settles_an_ambiguous_header(read):
    text = "Layer,M,K,N,\na,2,3,5,\n"
    with pytest.raises(InputError, match="line 1: the header is ambiguous"):
        read(text)
    assert shapes(read(text, layout="gemm")) == [("a", 1, 2, 5, 3)]
    assert shapes(read(text, layout="scalesim")) == [("a", 1, 2, 3, 5)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,m,n,k\na,1,1,1\nb,0,1,1\n", "line 3: m: '0' is less than 1"),
        ("name,m,n,k\na,1.5,1,1\n", "line 2: m: '1.5' is not a whole number"),
        ("name,m,n,k\na,1,1\n", "line 2: k: the cell is empty"),
        ("name,m,n,kk\na,1,1,1\n", "line 1: the column 'k' is missing"),
        ("name,compute_ms,weight_bytes,x\na,1,1,1\n", "line 1: the column 'compute_us'"),
        ("name,m,n,k\na,1e30,1,1\n", "line 2: m: .*limit"),
        ("name,m,n,k\na,1,1,1\nb,1e7,1e7,1e7\n", "line 3: .*limit"),
        ("name,m,n,k,count\na,1,1,1,1e6\nb,1,1,1,1\n", "line 3: count: .*limit"),
        ("name,m,n,k,batch\na,1,1,1,8\n", "line 2: batch: this is ambiguous"),
        ("name,m,n,k,inputs\nconv,1,1,1,\nb,1,1,1,cnov\n", "line 3: inputs: .*mean 'conv'"),
        ("name,m,n,k,compute_us,weight_bytes\na,1,1,1,1,1\n", "line 1: the header is ambiguous"),
        ("name,compute_us,weight_bytes\na,inf,1\n", "line 2: compute_us: 'inf' is not finite"),
        ("name,compute_us,weight_bytes\na,0,0\n", "line 2: .*no time and no bytes"),
        ("name,compute_us,weight_bytes\na,1,1\nTotal,1,1\n", "line 3: .*count twice"),
        ("Layer,M,N,K,\na,1,024,8,8,\n", "line 2: the row has more sizes"),
        (CONV_HEADER + "c,4,4,5,5,1,1,1,\n", "line 2: a 5 × 5 kernel doesn't fit"),
        (CONV_HEADER + "c,224,224,7", "line 2: kernel width: the cell is empty"),
        (CONV_HEADER + "c,H,W,R,S,C,K,U,\nd,4,4,1,1,1,1,1,\n", "line 2: height: 'H' is not a"),
        ("name,a,b,c,d,e,f,g\nc,4,4,1,1,1,1,1\n", "line 1: the header is ambiguous"),
        ("name,H,W,Cin,Cout,K,S,P\nc,4,4,1,1,1,1,1\n", "line 1: the header is ambiguous"),
        ("name,H,W,R,S,C,K,U,pad\nc,4,4,3,3,1,1,1,1\n", "line 2: pad: a topology has none"),
        ("name,H,W,R,S,C,K,U,groups\nc,4,4,3,3,2,2,1,2\n", "line 2: groups: a topology has none"),
        (CONV_HEADER + "c,4,4,1,1,1,1,1\nd;4;4;1;1;1;1;1\n", "line 3: height: the cell is empty"),
        (CONV_HEADER + "c,4,4,1,1,1,1,1\n#REF!\n", "line 3: height: the cell is empty"),
        ("name,m,n,k,count,repeat\na,1,1,1,1,2\n", "line 1: .* 'count' and 'repeat' could each"),
        (CONV_HEADER, "line 1: there are no layers"),
        ("<html>\n<body>\n", "line 1: expected a header with name,m,n,k"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(read, text, message):
    with pytest.raises(InputError, match=f"net.csv, {message}"):
        read(text)


def test_a_file_is_parsed_once_and_again_when_it_changes(read):
    layers = read("name,m,n,k\na,1,2,3\n")
    assert read("name,m,n,k\na,1,2,3\n") is layers
    assert read("name,m,n,k\na,1,2,4\n")[0].k == 4


@pytest.mark.parametrize("name", ["o/model.git", "o/a--b", "o/model.", "o/" + "m" * 200])
def test_a_name_that_the_hub_cannot_hold_is_a_missing_file(name):
    with pytest.raises(InputError, match=r"no such file or folder: .* nor is it a valid hub name"):
        npusim.layers(name)


def test_a_trace_has_no_sequence_length(tmp_path):
    path = tmp_path / "NET.CSV"
    path.write_text("name,m,n,k\na,1,2,3\n")
    with pytest.raises(InputError, match="seq"):
        reader_for(path).read(path, Lengths(seq=8))


@settings(max_examples=150)
@given(
    st.sampled_from(["", CONV_HEADER, "L,M,N,K,\n", "name,m,n,k,count,inputs\n"]),
    st.lists(st.sampled_from(["a", "DP", "1", "3", "0", "", "9e9", "\n", "#"]), max_size=20),
)
def test_any_rows_are_read_or_refused(read, header, cells):
    try:
        layers = read(header + ",".join(cells))
    except InputError as error:
        assert error.file
    else:
        assert all(layer.macs > 0 for layer in layers)
        assert len({layer.name for layer in layers}) == len(layers)


def test_a_topology_with_its_columns_moved_is_ambiguous(tmp_path):
    titles = "IFMAP Height,IFMAP Width,Filter Height,Filter Width,Num Filter,Channels,Strides"
    (tmp_path / "moved.csv").write_text(f"Layer name,{titles}\nconv,8,8,3,3,64,3,1")
    with pytest.raises(InputError, match=r"line 1: .* not in SCALE-Sim's order"):
        TraceReader().read(tmp_path / "moved.csv", Lengths())
